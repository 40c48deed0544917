//! NVML's C types. They are declared here, not imported, so that no mistake is shared with the product.

use std::ffi::{CStr, c_char};

/// Any `nvmlReturn_t` but success.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Error(pub u32);

impl Error {
    pub const UNINITIALIZED: Self = Self(1);
    pub const INVALID_ARGUMENT: Self = Self(2);
    pub const NOT_SUPPORTED: Self = Self(3);
    pub const NO_PERMISSION: Self = Self(4);
    pub const NOT_FOUND: Self = Self(6);
    pub const INSUFFICIENT_SIZE: Self = Self(7);
    pub const DRIVER_NOT_LOADED: Self = Self(9);
    pub const GPU_IS_LOST: Self = Self(15);
    pub const OPERATING_SYSTEM: Self = Self(17);
    pub const RESET_REQUIRED: Self = Self(16);
    pub const IN_USE: Self = Self(19);
    pub const INSUFFICIENT_RESOURCES: Self = Self(23);
    pub const VERSION_MISMATCH: Self = Self(25);

    pub fn text(self) -> &'static CStr {
        match self {
            Self(0) => c"Success",
            Self::UNINITIALIZED => c"Uninitialized",
            Self::INVALID_ARGUMENT => c"Invalid Argument",
            Self::NOT_SUPPORTED => c"Not Supported",
            Self::NO_PERMISSION => c"Insufficient Permissions",
            Self::NOT_FOUND => c"Not Found",
            Self::INSUFFICIENT_SIZE => c"Insufficient Size",
            Self::DRIVER_NOT_LOADED => c"Driver Not Loaded",
            Self::GPU_IS_LOST => c"GPU is lost",
            Self::OPERATING_SYSTEM => c"Operating System Error",
            Self::RESET_REQUIRED => c"GPU requires restart",
            Self::IN_USE => c"In use by another client",
            Self::INSUFFICIENT_RESOURCES => c"Insufficient Resources",
            Self::VERSION_MISMATCH => c"Argument Version Mismatch",
            _ => c"Unknown Error",
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::NotFound => Self::DRIVER_NOT_LOADED,
            _ => Self::OPERATING_SYSTEM,
        }
    }
}

pub type Result<T = ()> = std::result::Result<T, Error>;

/// A pointer that the caller passes for a result. It may be null.
pub type Out<'a, T> = Option<&'a mut T>;

pub fn status(result: Result) -> u32 {
    result.err().map_or(0, |error| error.0)
}

pub fn put<T>(out: Out<T>, value: T) -> Result {
    *out.ok_or(Error::INVALID_ARGUMENT)? = value;
    Ok(())
}

/// The start of a caller's character buffer. Only C makes one, and passes its length beside it.
#[repr(transparent)]
pub struct TextOut(*mut c_char);

impl TextOut {
    pub fn put(self, length: u32, text: &str) -> Result {
        if self.0.is_null() {
            return Err(Error::INVALID_ARGUMENT);
        }
        // SAFETY: NVML's contract is that the pointer has room for `length` bytes.
        let buffer = unsafe { std::slice::from_raw_parts_mut(self.0.cast(), length as usize) };
        copy_text(buffer, text)
    }
}

/// A caller's C string. Only C makes one.
#[repr(transparent)]
pub struct TextIn(*const c_char);

impl TextIn {
    pub fn get(&self) -> Result<&str> {
        if self.0.is_null() {
            return Err(Error::INVALID_ARGUMENT);
        }
        // SAFETY: NVML's contract is a terminated string that outlives the call.
        let text = unsafe { CStr::from_ptr(self.0) };
        text.to_str().map_err(|_| Error::INVALID_ARGUMENT)
    }
}

pub fn copy_text(buffer: &mut [u8], text: &str) -> Result {
    let room = buffer
        .get_mut(..=text.len())
        .ok_or(Error::INSUFFICIENT_SIZE)?;
    room[..text.len()].copy_from_slice(text.as_bytes());
    room[text.len()] = 0;
    Ok(())
}

/// `nvmlDevice_t`: a tag, the GPU's place on the node, and a MIG slice's index plus one.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Handle(usize);

impl Handle {
    const TAG: usize = 0x6770;

    pub fn new(gpu: usize, slice: Option<usize>) -> Self {
        Self(Self::TAG << 16 | gpu << 8 | slice.map_or(0, |slice| slice + 1))
    }

    pub fn gpu(self) -> Result<usize> {
        (self.0 >> 16 == Self::TAG)
            .then_some(self.0 >> 8 & 0xff)
            .ok_or(Error::INVALID_ARGUMENT)
    }

    pub fn slice(self) -> Option<usize> {
        (self.0 & 0xff).checked_sub(1)
    }
}

/// `nvmlGpuInstance_t` or `nvmlComputeInstance_t`: a tag for each, the GPU's index, and the GPU instance's id.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct InstanceHandle(usize);

impl InstanceHandle {
    const TAG: usize = 0x6900;

    pub fn new(gpu: usize, id: u32, is_compute: bool) -> Self {
        Self((Self::TAG + usize::from(is_compute)) << 16 | gpu << 8 | id as usize)
    }

    pub fn compute_instance(self) -> Self {
        Self(self.0 | 1 << 16)
    }

    pub fn parts(self, is_compute: bool) -> Option<(Handle, u32)> {
        (self.0 >> 16 == Self::TAG + usize::from(is_compute))
            .then(|| (Handle::new(self.0 >> 8 & 0xff, None), self.0 as u32 & 0xff))
    }
}

#[repr(C)]
pub struct InstanceProfileInfo {
    /// The id, peer-to-peer support, slices, instances, multiprocessors, copy engines, decoders, encoders, JPEG and OFA.
    pub counts: [u32; 10],
    pub memory_mib: u64,
}

#[repr(C)]
pub struct NamedProfileInfo {
    pub version: u32,
    pub counts: [u32; 10],
    pub memory_mib: u64,
    pub name: [u8; 96],
}

/// The id, slices, instances, multiprocessors, copy engines, decoders, encoders, JPEG and OFA.
#[repr(C)]
pub struct ComputeProfileInfo(pub [u32; 9]);

#[repr(C)]
pub struct Attributes {
    /// Multiprocessors, copy engines, decoders, encoders, JPEG, OFA, and the slices of the GPU and the compute instance.
    pub counts: [u32; 8],
    pub memory_mib: u64,
}

#[repr(C)]
pub struct Memory {
    pub version: u32,
    pub total: u64,
    pub reserved: u64,
    pub free: u64,
    pub used: u64,
}

#[repr(C)]
pub struct Process {
    pub pid: u32,
    pub memory: u64,
    pub gpu_instance: u32,
    pub compute_instance: u32,
}

#[repr(C)]
pub struct PciInfo {
    pub bus_id_legacy: [u8; 16],
    pub domain: u32,
    pub bus: u32,
    pub device: u32,
    pub device_id: u32,
    pub subsystem_id: u32,
    pub bus_id: [u8; 32],
}

#[repr(C)]
pub struct FieldValue {
    pub id: u32,
    pub scope: u32,
    pub timestamp_us: u64,
    pub latency_us: u64,
    pub value_type: u32,
    pub status: u32,
    pub value: u64,
}

#[repr(C)]
pub struct ViolationTime {
    pub reference_us: u64,
    pub violation_ns: u64,
}

#[repr(C)]
pub struct Utilization {
    pub gpu: u32,
    pub memory: u32,
}

pub type Mask = [u32; 8];

#[repr(C)]
pub struct ProfileInfo {
    pub version: u32,
    pub id: u32,
    pub priority: u32,
    pub conflicts: Mask,
}

#[repr(C)]
pub struct ProfilesInfo {
    pub version: u32,
    pub supported: Mask,
    pub by_id: [ProfileInfo; 255],
}

#[repr(C)]
pub struct CurrentProfiles {
    pub version: u32,
    pub supported: Mask,
    pub requested: Mask,
    pub enforced: Mask,
}

#[repr(C)]
pub struct RequestedProfiles {
    pub version: u32,
    pub mask: Mask,
}

#[repr(C)]
pub struct UpdateProfiles {
    pub operation: u32,
    pub mask: Mask,
}

/// What the `version` field of a first-version struct must hold.
pub const fn version_1<T>() -> u32 {
    size_of::<T>() as u32 | 1 << 24
}

pub const fn version_2<T>() -> u32 {
    size_of::<T>() as u32 | 2 << 24
}
