"""Functions that the checks run in a subprocess, where a crash or a hang becomes a failed check."""

from dataclasses import dataclass

_CUDA_ERROR_MEMORY_ALLOCATION = 2  # from driver_types.h


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda_version: str | None
    gpu_count: int
    """The number of GPUs that PyTorch can initialize."""
    init_error: str
    """The error message, if CUDA could not be initialized."""


@dataclass(frozen=True)
class GpuInfo:
    name: str
    capability: tuple[int, int]
    total_bytes: int
    build_architectures: list[str]


def get_torch_build() -> TorchBuild:
    import torch

    gpu_count = 0
    init_error = ""
    try:
        torch.cuda.init()
        gpu_count = torch.cuda.device_count()
    except Exception as error:
        init_error = str(error).strip().partition("\n")[0]
    return TorchBuild(str(torch.__version__), torch.version.cuda, gpu_count, init_error)


def get_gpu_info(index: int) -> GpuInfo:
    import torch

    properties = torch.cuda.get_device_properties(index)
    capability = (properties.major, properties.minor)
    return GpuInfo(properties.name, capability, properties.total_memory, torch.cuda.get_arch_list())


def measure_free_bytes(index: int) -> int | None:
    """Run test kernels on GPU `index` and return its free bytes, or None if it is out of memory."""
    import torch

    from harness.utils.devices import run_test_kernels

    try:
        run_test_kernels(torch.device("cuda", index))
    except torch.OutOfMemoryError:
        return None
    except torch.AcceleratorError as error:
        if getattr(error, "error_code", None) == _CUDA_ERROR_MEMORY_ALLOCATION:
            return None
        raise
    return torch.cuda.mem_get_info(index)[0]


def compile_test_kernel() -> None:
    import torch

    from harness.utils.devices import get_default_device

    def apply_gate(x: torch.Tensor) -> torch.Tensor:
        return x * x.sigmoid() + 1

    x = torch.linspace(-1, 1, 1024, device=get_default_device())
    torch.testing.assert_close(torch.compile(apply_gate)(x), apply_gate(x))


def run_training_step() -> str:
    """Run one step through DeepSpeed and the fused optimizer, and return the device's name."""
    import torch

    from harness.train.process import start_deepspeed
    from harness.utils.devices import get_default_device

    device = get_default_device()
    deepspeed = start_deepspeed(device)
    layer = torch.nn.Linear(8, 8, device=device)
    initial_weight = layer.weight.detach().clone()
    optimizer = torch.optim.Adam(layer.parameters(), fused=True)
    engine, *_ = deepspeed.initialize(
        model=layer, optimizer=optimizer, config={"train_batch_size": 2}
    )
    engine.backward(engine(torch.ones(2, 8, device=device)).square().mean())
    engine.step()
    if layer.weight.equal(initial_weight):
        raise RuntimeError("an Adam step did not change the weights")
    return str(device)
