"""Loads binaries through the CUDA driver, and gives the launcher the driver's entry points."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from cuda.bindings import driver as cuda

from pytile.emit.program import Launch
from pytile.errors import PytileError, ToolchainError
from pytile.runtime import refusals
from pytile.runtime._launcher import Module

_ABI_VERSION = 12000  # the CUDA release whose signatures csrc/launcher/driver.h follows


def load(image: bytes, launches: Sequence[Launch], gpu: int) -> Module:
    """It stays loaded for good, since a queued launch or a CUDA graph may outlive the kernel object."""
    device, context = _primary_context(gpu)
    limit = _checked(
        cuda.cuDeviceGetAttribute(cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device)
    )
    refusals.check_shared_memory(launches, gpu, limit)
    _checked(cuda.cuCtxPushCurrent(context))
    try:
        module = _checked(cuda.cuModuleLoadData(image))
        functions = [_function(module, launch) for launch in launches]
        loaded = list(zip(functions, launches, strict=True))
        persistent = [
            _resident_in_clusters(function, launch, device) if launch.is_persistent else 0
            for function, launch in loaded
        ]
        cooperative = [
            _resident_blocks(function, launch, device) for function, launch in loaded if launch.is_cooperative
        ]
    finally:
        cuda.cuCtxPopCurrent()
    return Module(
        functions,
        launch=_entry_point("cuLaunchKernelEx"),
        encode_tensor_map=_entry_point("cuTensorMapEncodeTiled"),
        encode_im2col=_entry_point("cuTensorMapEncodeIm2col"),
        make_error=partial(_launch_error, gpu, cooperative),
        context=int(context),
        get_context=_entry_point("cuCtxGetCurrent"),
        set_context=_entry_point("cuCtxSetCurrent"),
        resident_blocks=persistent,
        driver_version=driver_version(),
    )


def driver_version() -> int:
    """As 12080 for CUDA 12.8."""
    return int(_checked(cuda.cuDriverGetVersion()))


def device_attribute(gpu: int, name: str) -> int:
    """One of CU_DEVICE_ATTRIBUTE_*, or 0 if the driver does not tell. It creates no context."""
    _checked(cuda.cuInit(0))
    attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    status, value = cuda.cuDeviceGetAttribute(attribute, _checked(cuda.cuDeviceGet(gpu)))
    return int(value) if status == cuda.CUresult.CUDA_SUCCESS else 0


def _function(module: Any, launch: Launch) -> int:
    function = _checked(cuda.cuModuleGetFunction(module, launch.symbol.encode()))
    attribute = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(cuda.cuFuncSetAttribute(function, attribute, launch.shared_bytes))
    return int(function)


def _resident_blocks(function: int, launch: Launch, device: Any) -> int:
    each = _checked(cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, launch.threads, launch.shared_bytes))
    attribute = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    return int(each * _checked(cuda.cuDeviceGetAttribute(attribute, device)))


def _resident_in_clusters(function: int, launch: Launch, device: Any) -> int:
    """A cluster must lie within one GPC, which may leave some SMs idle."""
    if (size := launch.cluster[0]) == 1:
        return _resident_blocks(function, launch, device)
    cluster, config = cuda.CUlaunchAttribute(), cuda.CUlaunchConfig()
    cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = launch.cluster
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.cluster
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = launch.shared_bytes, [cluster], 1
    return size * int(_checked(cuda.cuOccupancyMaxActiveClusters(function, config)))


def _launch_error(gpu: int, resident_blocks: Sequence[int], status: int) -> PytileError:
    if status != cuda.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE:
        return _error(status)
    return refusals.cooperative_grid_too_large(gpu, resident_blocks)


@cache
def _primary_context(gpu: int) -> tuple[Any, Any]:
    """The device, and the context that torch uses on it."""
    _checked(cuda.cuInit(0))
    device = _checked(cuda.cuDeviceGet(gpu))
    return device, _checked(cuda.cuDevicePrimaryCtxRetain(device))


@cache
def _entry_point(name: str) -> int:
    # The legacy stream is what torch means by stream 0.
    flags = cuda.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM.value
    if address := _checked(cuda.cuGetProcAddress(name.encode(), _ABI_VERSION, flags)):
        return int(address)
    raise ToolchainError(f"the CUDA driver lacks {name}", "install a newer driver")


def _checked(result: tuple[Any, ...]) -> Any:
    """The value, if any, that follows a call's status."""
    status, *values = result
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise _error(int(status))
    return values[0] if values else None


def _error(status: int) -> ToolchainError:
    code = cuda.CUresult(status)
    description = cuda.cuGetErrorString(code)[1] or b"no description"
    return ToolchainError(f"the CUDA driver reports {code.name}: {description.decode()}")
