"""The judges, by the names that targets know them by."""

from capsnets.targets import Target
from capsnets.uncertainty.intervals import IntervalJudge
from capsnets.uncertainty.judge import Judge
from capsnets.uncertainty.ranges import RangeJudge

_JUDGES: dict[str, type[Judge]] = {"sets": Judge, "ranges": RangeJudge, "intervals": IntervalJudge}


def judge_for(target: Target) -> type[Judge]:
    return _JUDGES[target.judged_by]
