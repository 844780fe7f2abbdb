"""What a device is, and its limits."""

from functools import cache
from typing import Annotated, NamedTuple, get_type_hints

from cydnn._calls.generated.cudart import cudaDeviceAttr
from cydnn.capi.cuda._arguments import c_function, count_of, member_of, ordinal_of
from cydnn.runtime import devices, driver
from cydnn.runtime.errors import LibraryError

_Three = tuple[int, int, int]

# The reference device has the limits of compute capability 9.0, so that a port sizes its launches as
# it will on a GPU, and one multiprocessor. Its other attributes are 0.
_OF_REFERENCE = {
    "ComputeCapabilityMajor": 9,
    "MultiProcessorCount": 1,
    "WarpSize": 32,
    "MaxThreadsPerBlock": 1024,
    "MaxBlockDimX": 1024,
    "MaxBlockDimY": 1024,
    "MaxBlockDimZ": 64,
    "MaxGridDimX": (1 << 31) - 1,
    "MaxGridDimY": 65535,
    "MaxGridDimZ": 65535,
    "MaxThreadsPerMultiProcessor": 2048,
    "MaxBlocksPerMultiprocessor": 32,
    "MaxRegistersPerBlock": 64 << 10,
    "MaxRegistersPerMultiprocessor": 64 << 10,
    "MaxSharedMemoryPerBlock": 48 << 10,
    "MaxSharedMemoryPerBlockOptin": 227 << 10,
    "MaxSharedMemoryPerMultiprocessor": 228 << 10,
    "ReservedSharedMemoryPerBlock": 1 << 10,
    "TotalConstantMemory": 64 << 10,
    "MaxPitch": (1 << 31) - 1,
    "TextureAlignment": 512,
    "TexturePitchAlignment": 32,
    "UnifiedAddressing": 1,
    "CanMapHostMemory": 1,
    "HostRegisterSupported": 1,
    "MemoryPoolsSupported": 1,
}


class cudaDeviceProp(NamedTuple):
    """A device's properties, with the fields that CUDA 13 removed. Arrays are tuples."""

    name: str
    uuid: bytes
    totalGlobalMem: int
    # Each of the others is annotated with the attributes that it holds.
    major: Annotated[int, "ComputeCapabilityMajor"]
    minor: Annotated[int, "ComputeCapabilityMinor"]
    multiProcessorCount: Annotated[int, "MultiProcessorCount"]
    warpSize: Annotated[int, "WarpSize"]
    maxThreadsPerBlock: Annotated[int, "MaxThreadsPerBlock"]
    maxThreadsDim: Annotated[_Three, "MaxBlockDimX", "MaxBlockDimY", "MaxBlockDimZ"]
    maxGridSize: Annotated[_Three, "MaxGridDimX", "MaxGridDimY", "MaxGridDimZ"]
    maxThreadsPerMultiProcessor: Annotated[int, "MaxThreadsPerMultiProcessor"]
    maxBlocksPerMultiProcessor: Annotated[int, "MaxBlocksPerMultiprocessor"]
    regsPerBlock: Annotated[int, "MaxRegistersPerBlock"]
    regsPerMultiprocessor: Annotated[int, "MaxRegistersPerMultiprocessor"]
    sharedMemPerBlock: Annotated[int, "MaxSharedMemoryPerBlock"]
    sharedMemPerBlockOptin: Annotated[int, "MaxSharedMemoryPerBlockOptin"]
    sharedMemPerMultiprocessor: Annotated[int, "MaxSharedMemoryPerMultiprocessor"]
    reservedSharedMemPerBlock: Annotated[int, "ReservedSharedMemoryPerBlock"]
    totalConstMem: Annotated[int, "TotalConstantMemory"]
    memPitch: Annotated[int, "MaxPitch"]
    memoryBusWidth: Annotated[int, "GlobalMemoryBusWidth"]
    l2CacheSize: Annotated[int, "L2CacheSize"]
    persistingL2CacheMaxSize: Annotated[int, "MaxPersistingL2CacheSize"]
    accessPolicyMaxWindowSize: Annotated[int, "MaxAccessPolicyWindowSize"]
    globalL1CacheSupported: Annotated[int, "GlobalL1CacheSupported"]
    localL1CacheSupported: Annotated[int, "LocalL1CacheSupported"]
    textureAlignment: Annotated[int, "TextureAlignment"]
    texturePitchAlignment: Annotated[int, "TexturePitchAlignment"]
    surfaceAlignment: Annotated[int, "SurfaceAlignment"]
    maxTexture1D: Annotated[int, "MaxTexture1DWidth"]
    maxTexture2D: Annotated[tuple[int, int], "MaxTexture2DWidth", "MaxTexture2DHeight"]
    maxTexture3D: Annotated[_Three, "MaxTexture3DWidth", "MaxTexture3DHeight", "MaxTexture3DDepth"]
    pciBusID: Annotated[int, "PciBusId"]
    pciDeviceID: Annotated[int, "PciDeviceId"]
    pciDomainID: Annotated[int, "PciDomainId"]
    integrated: Annotated[int, "Integrated"]
    ECCEnabled: Annotated[int, "EccEnabled"]
    tccDriver: Annotated[int, "TccDriver"]
    isMultiGpuBoard: Annotated[int, "IsMultiGpuBoard"]
    multiGpuBoardGroupID: Annotated[int, "MultiGpuBoardGroupID"]
    asyncEngineCount: Annotated[int, "AsyncEngineCount"]
    concurrentKernels: Annotated[int, "ConcurrentKernels"]
    streamPrioritiesSupported: Annotated[int, "StreamPrioritiesSupported"]
    computePreemptionSupported: Annotated[int, "ComputePreemptionSupported"]
    cooperativeLaunch: Annotated[int, "CooperativeLaunch"]
    clusterLaunch: Annotated[int, "ClusterLaunch"]
    unifiedAddressing: Annotated[int, "UnifiedAddressing"]
    canMapHostMemory: Annotated[int, "CanMapHostMemory"]
    hostRegisterSupported: Annotated[int, "HostRegisterSupported"]
    managedMemory: Annotated[int, "ManagedMemory"]
    concurrentManagedAccess: Annotated[int, "ConcurrentManagedAccess"]
    pageableMemoryAccess: Annotated[int, "PageableMemoryAccess"]
    memoryPoolsSupported: Annotated[int, "MemoryPoolsSupported"]
    clockRate: Annotated[int, "ClockRate"]
    memoryClockRate: Annotated[int, "MemoryClockRate"]
    deviceOverlap: Annotated[int, "GpuOverlap"]
    kernelExecTimeoutEnabled: Annotated[int, "KernelExecTimeout"]
    computeMode: Annotated[int, "ComputeMode"]
    singleToDoublePrecisionPerfRatio: Annotated[int, "SingleToDoublePrecisionPerfRatio"]


def _attribute(ordinal: int, attribute: cudaDeviceAttr) -> int:
    if ordinal == devices.CPU:
        return _OF_REFERENCE.get(attribute.name.removeprefix("cudaDevAttr"), 0)
    try:
        key = driver.start().CUdevice_attribute(int(attribute))  # the driver has the same numbers
    except ValueError:
        raise LibraryError(f"{attribute!r} needs a newer cuda-bindings") from None
    return int(driver.call(None, "cuDeviceGetAttribute", key, ordinal))


@cache
def _properties(ordinal: int) -> cudaDeviceProp:
    known = devices.properties(ordinal)
    fields: dict[str, object] = {"name": known.name}
    if ordinal == devices.CPU:
        fields.update(uuid=bytes(16), totalGlobalMem=devices.host_memory()[1])
    else:
        identity = driver.call(None, "cuDeviceGetUuid", ordinal).bytes
        fields.update(uuid=bytes(identity), totalGlobalMem=known.memory)
    for field, hint in get_type_hints(cudaDeviceProp, include_extras=True).items():
        if field not in fields:
            values = [_attribute(ordinal, cudaDeviceAttr[f"cudaDevAttr{n}"]) for n in hint.__metadata__]
            fields[field] = values[0] if len(values) == 1 else tuple(values)
    return cudaDeviceProp._make(fields.values())


@c_function
def cudaGetDeviceProperties(device: int) -> cudaDeviceProp:
    """The name, sizes and limits of the device with the number `device`."""
    return _properties(ordinal_of(device))


@c_function
def cudaDeviceGetAttribute(attr: int, device: int) -> int:
    """The value of `attr`, a `cudaDeviceAttr`, for the device with the number `device`."""
    return _attribute(ordinal_of(device), member_of(attr, cudaDeviceAttr, "attr"))


@c_function
def cudaDeviceGetPCIBusId(len: int, device: int) -> str:
    """The address of `device` as "domain:bus:device.function", cut to fit `len` bytes with a NUL."""
    found = _properties(ordinal_of(device))
    text = f"{found.pciDomainID:04X}:{found.pciBusID:02X}:{found.pciDeviceID:02X}.0"
    return text[: count_of(len, "len", 1) - 1]
