"""A second device that computes on the CPU, and refuses what CUDA refuses.

Its tensors do not mix with the CPU's tensors or generators, and do not become NumPy arrays. `install` cannot be
undone, so call it in a process of its own.
"""

import sys
from collections import Counter

import torch
from lightning import Trainer
from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import capsnets.devices

NAME = "simulated"
operations = Counter()  # what ran on the device, by name

_CPU = torch.device("cpu")
_FACTORIES = "empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "eye", "eye.m"
_FACTORIES += "linspace", "randperm", "randperm.generator"
_COPIES = "copy_", "_to_copy", "_has_compatible_shallow_copy_type"
_INDEXING = "index", "index_put", "index_put_", "_index_put_impl_"
_generator_devices = {}  # by address, since an operator is handed another Python object
_libraries = []  # a library's kernels last only as long as it does


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        with torch.inference_mode(values.is_inference()):
            tensor = cls._make_wrapper_subclass(cls, values.shape, device=f"{NAME}:0", **layout)
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):  # only inference mode leaves these whole
            return operator.decompose(*args, **(kwargs or {}))
        return _run(operator, *args, **(kwargs or {}))

    def numpy(self, *, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")

    def tolist(self):
        return self.on_host.tolist()

    def __repr__(self):
        return f"{self.on_host!r} on {self.device}"

    def __reduce_ex__(self, protocol):
        """As a GPU's tensor does, it goes into a file that `map_location="cpu"` reads."""
        return self.on_host.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin


class _Generator(torch.Generator):
    """A backend written in Python cannot have generators, so this is the CPU's with a label."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        _generator_devices[generator._cdata] = torch.device(device)
        return generator

    @property
    def device(self):
        return _generator_devices[self._cdata]


def _each(change, value):
    """PyTorch's `tree_map` would double the tests' time."""
    if isinstance(value, list | tuple):
        return type(value)([_each(change, part) for part in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def _refuse_mixing(name, args, kwargs):
    if name in _COPIES:
        return
    if name in _INDEXING:  # a device's tensor may be indexed from the CPU, but not the other way round
        args = args[0], *args[2:]
    generator = kwargs.get("generator")
    if generator is not None and _generator_devices.get(generator._cdata, _CPU) == _CPU:
        raise RuntimeError(f"{name}: expected a '{NAME}' device type for generator but found 'cpu'")

    def refuse(tensor):
        is_scalar = tensor.ndim == 0 and not (name.endswith("_") and tensor is args[0])
        if tensor.is_cpu and not is_scalar:
            raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found {NAME} and cpu")

    _each(refuse, [*args, *kwargs.values()])


def _run(operator, *args, **kwargs):
    name = operator.overloadpacket.__name__
    operations[name] += 1
    _refuse_mixing(name, args, kwargs)
    stays = kwargs.get("device") != _CPU
    if "device" in kwargs:
        kwargs["device"] = _CPU
    given = {}

    def unwrap(value):
        values = getattr(value, "on_host", value)
        given[id(values)] = value
        return values

    def wrap(value):
        if id(value) in given and operator._schema.is_mutable:
            return _reshaped_like(given[id(value)], value)
        return DeviceTensor(value) if stays else value

    kwargs = {key: _each(unwrap, value) for key, value in kwargs.items()}
    return _each(wrap, operator(*_each(unwrap, args), **kwargs))


def _reshaped_like(tensor, values):
    """After an operation in place, such as `unsqueeze_`."""
    if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):
        with torch._C._DisableTorchDispatch():
            tensor.data = DeviceTensor(values)
    return tensor


def _copy(source, target, non_blocking=False):
    getattr(target, "on_host", target).copy_(getattr(source, "on_host", source))
    return target


def _register_with_pytorch():
    _setup_privateuseone_for_python_backend(NAME)
    getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    library = torch.library.Library("aten", "IMPL")
    for factory in _FACTORIES:
        name, _, overload = factory.partition(".")
        operator = getattr(getattr(torch.ops.aten, name), overload or "default")
        library.impl(factory, lambda *args, _own=operator, **kwargs: _run(_own, *args, **kwargs), "PrivateUse1")
    # `torch.tensor` needs these two, since it does not go through `__torch_dispatch__`.
    library.impl("_local_scalar_dense", lambda tensor: tensor.on_host.item(), "PrivateUse1")
    library.impl("_copy_from", _copy, "PrivateUse1")
    _libraries.append(library)
    torch.Generator = _Generator
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # `.data =` cannot change a tensor's class


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        assert device.type == NAME


def _register_with_lightning(device):
    """Lightning gives an accelerator that it does not know the CPU, unless the strategy names another device."""
    AcceleratorRegistry.register(NAME, _Accelerator)
    create = Trainer.__init__

    def create_on_device(trainer, **arguments):
        if arguments.get("accelerator") == NAME:
            arguments["strategy"] = SingleDeviceStrategy(device)
        create(trainer, **arguments)

    create_on_device.__wrapped__ = create  # keeps the signature
    Trainer.__init__ = create_on_device


def install():
    """From now on, capsnets takes this device wherever it would take a GPU."""
    _register_with_pytorch()
    device = torch.device(NAME, 0)
    _register_with_lightning(device)
    original = capsnets.devices.choose_device
    for name, module in list(sys.modules.items()):
        if name.startswith(("capsnets", "experiments")) and vars(module).get("choose_device") is original:
            module.choose_device = lambda accelerator="auto": _CPU if accelerator == "cpu" else device
    return device
