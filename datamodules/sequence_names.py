"""What a scan's path or DICOM header calls its sequence. The usual spellings of one sequence get one name."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

CHANNEL = "channel {}"
OF_MRI = "t1", "t1ce", "t2", "flair", "stir", "pd", "dwi", "adc", "hbv", "swi"
_GLUED = r"(?:wi?)?(?:[tf]?se|[tf]fe|fs)?"  # Scanners write T1WI and T2TSE, and Philips puts s or e before them.
_T1 = rf"[se]?t1 ?{_GLUED}|t1 ?flair|mp ?rage|f?spgr|bravo"
_AGENT = r"ce|c|gd|gado?|post(?: ?contrast)?|(?:with )?contrast|km"
# The first that fits is the name, so `T2 FLAIR` is flair and `DWI ADC` is adc.
_OF_VOLUMES = {
    "ed": r"ed|end ?diastol(?:e|ic)",
    "es": r"es|end ?systol(?:e|ic)",
    "adc": r"[de]?adc|apparent diffusion coefficient",
    "hbv": r"hbv",
    "dwi": r"dwi?|diff|diffusion|tracew?",
    "swi": r"swi|swan|t2 ?star(?:w)?",
    "t1ce": rf"(?:{_T1}) ?(?:{_AGENT})|ce ?t1",
    "t1": rf"(?:{_T1})(?: ?(?:n|pre))?",
    "flair": r"(?:t2)?flair|t2 ?f|dark ?fluid|da fl",
    "stir": r"stir|tirm",
    "t2": rf"[se]?t2 ?{_GLUED}",
    "pd": r"pdw?",
    "arterial": r"art(?:erial)?",
    "venous": r"venous|portal|pvp?",
    "delayed": r"delay(?:ed)?",
    "unenhanced": r"unenhanced|native|non ?contrast|pre ?contrast",
    "pet": r"pet|suv",
    "ct": r"ct",
}
_VIEWS = {"cc": r"[lr]?cc", "mlo": r"[lr]?mlo", "frontal": r"frontal|front|pa|ap", "lateral": r"lateral|lat|ll|rl"}
_PLANES = {"axial": r"axial|ax|tra|transverse", "coronal": r"coronal|cor", "sagittal": r"sagittal|sag"}
_OF_PICTURES = {name: form for name, form in _OF_VOLUMES.items() if name not in ("ed", "es", "pd", "ct")} | _VIEWS
_OF_PICTURES |= {"arterial": r"arterial", "venous": r"venous|portal", "delayed": r"delayed"}
_SEPARATOR = r"[\W_]"


def _whole(form: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![^\W_])(?:{form.replace(' ', _SEPARATOR)})(?![^\W_])", re.IGNORECASE)


_FORMS = {name: _whole(form) for name, form in (_OF_VOLUMES | _VIEWS | _PLANES).items()}
_WITH_AGENT = _whole(_AGENT)
_WITHOUT_AGENT = _whole(r"pre|non|no|wo|without")


class Naming(NamedTuple):
    """A scan's sequence, from its usual name down to its whole description."""

    usual: str = ""  # such as t2; empty if no usual spelling is found
    plane: str = ""
    description: str = ""  # as it is written
    folder: str = ""
    channel: str = ""  # its numbered name, if it has another

    @property
    def names(self) -> tuple[str, str, str]:
        """Each tells more scans apart than the one before."""
        whole = plain(self.description) or self.usual or self.plane
        return self.usual or whole, f"{self.usual} {self.plane}".strip() if self.usual else whole, whole

    def fit(self, wanted: str) -> int:
        """Returns how well it fits a result of `usual_name`, or 0. The name t1 is never a part of t1ce."""
        best, texts = 0, () if self.channel else (self.description, self.folder)
        for choice in wanted.split("|"):
            is_part = not _is_usual(choice) and any(_squeezed(choice) in _squeezed(text) for text in texts)
            levels = [level for level, name in enumerate(self.names, 2) if name == choice]
            best = max(best, is_part or choice in filter(None, (self.plane, self.channel)), *levels)
        return int(best)


def plain(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.casefold()))


def _squeezed(text: str) -> str:
    return plain(text).replace(" ", "")


def _is_usual(name: str) -> bool:
    return all(word in _FORMS for word in name.split()) or name.startswith(CHANNEL.format(""))


def usual_name(given: str) -> str:
    """Returns the name that `data.sequences` means, as t1ce for T1Gd. Other text is kept, in small letters."""
    if "|" in given:
        return "|".join(map(usual_name, given.split("|")))
    if re.fullmatch(r"0*\d", text := plain(given)):
        return CHANNEL.format(int(text))
    return next((name for name, form in _FORMS.items() if form.fullmatch(text)), text)


def _first(text: str, names: Sequence[str]) -> str:
    return next((name for name in names if _FORMS[name].search(text)), "")


def naming_of(description: str, is_volume: bool, has_agent: bool = False) -> Naming:
    """A header may say that the scan `has_agent`, where its description does not."""
    usual = _first(description, list(_OF_VOLUMES if is_volume else _OF_PICTURES))
    if usual == "t1" and (has_agent or _WITH_AGENT.search(description)) and not _WITHOUT_AGENT.search(description):
        usual = "t1ce"
    return Naming(usual, _first(description, list(_PLANES)) if is_volume else "", description)


class PathNames:
    """Finds sequences in the parts of paths. The words that a user or a model `wanted` count as usual ones."""

    def __init__(self, wanted: Sequence[str], is_volume: bool) -> None:
        self.is_volume = is_volume
        choices = [choice for name in wanted for choice in name.split("|") if not _is_usual(choice)]
        forms = [
            *sorted(choices, key=len, reverse=True),
            *(_OF_VOLUMES | _PLANES if is_volume else _OF_PICTURES).values(),
        ]
        self._any = _whole("|".join(forms))

    def naming(self, parts: Sequence[str]) -> Naming:
        """The deepest part that names a sequence decides. Its description leaves out what comes before the name."""
        for part in reversed(parts):
            if found := self._any.search(part):
                words = re.sub(r"(?<![^\W_])\d+(?![^\W_])", "", part[found.start() :])
                return naming_of(part, self.is_volume)._replace(description=words.strip(" _-."))
        return Naming()

    def is_in(self, words: Iterable[str]) -> bool:
        return any(map(self._any.fullmatch, words))

    def without_names(self, parts: Sequence[str]) -> list[str]:
        return [re.sub(r"([ _.-])[ _.-]+", r"\1", self._any.sub("", part)).strip(" _-.") for part in parts]

    def before_name(self, parts: Sequence[str]) -> list[str]:
        """Converters end a file's name with its whole description and its number, which differ within a patient."""
        return self.without_names([*parts[:-1], self._any.split(parts[-1], maxsplit=1)[0]])
