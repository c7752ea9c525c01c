//! `cuInit`, and the GPUs that it finds.

use std::ffi::{c_char, c_int};
use std::sync::OnceLock;
use std::time::Duration;
use std::{env, ptr};

use crate::probes::Counter;
use crate::status::{Error, Out, Result, Status, call, put, require};

pub const MEMORY_BYTES: usize = 16 << 30;

static MACHINE: OnceLock<Machine> = OnceLock::new();

pub struct Machine {
    /// For each ordinal, the GPU's index in the machine.
    visible: Vec<u8>,
    bytes_per_second: f64,
    latency: Duration,
}

impl Machine {
    fn from_env() -> Self {
        let number = |name, default| env::var(name).map_or(default, |n| n.parse().expect(name));
        let devices = number("CUDA_MOCK_DEVICES", 2u64) as u8;
        // The driver stops at the first entry that names no GPU.
        let index = |entry: &str| entry.trim().parse().ok().filter(|&index| index < devices);
        let visible = match env::var("CUDA_VISIBLE_DEVICES") {
            Ok(list) => list.split(',').map_while(index).collect(),
            Err(_) => (0..devices).collect(),
        };
        Self {
            visible,
            bytes_per_second: number("CUDA_MOCK_MB_S", 8000) as f64 * 1e6,
            latency: Duration::from_micros(number("CUDA_MOCK_LATENCY_US", 50)),
        }
    }

    pub fn time_to_copy(&self, bytes: usize) -> Duration {
        self.latency + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second)
    }
}

pub fn machine() -> Result<&'static Machine> {
    MACHINE.get().filter(|machine| !machine.visible.is_empty()).ok_or(Error::NotInitialized)
}

/// The index in the machine of the GPU with this ordinal.
pub fn physical_index(device: c_int) -> Result<u8> {
    machine()?.visible.get(device as usize).copied().ok_or(Error::InvalidDevice)
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> Status {
    Counter::Inits.add(1);
    if MACHINE.get_or_init(Machine::from_env).visible.is_empty() {
        return Error::NoDevice as Status;
    }
    call(|| require(flags == 0, Error::InvalidValue))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(out: Out<c_int>) -> Status {
    call(|| put(out, machine()?.visible.len() as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(out: Out<c_int>, ordinal: c_int) -> Status {
    call(|| physical_index(ordinal).and_then(|_| put(out, ordinal)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(out: Out<c_int>, attribute: u32, device: c_int) -> Status {
    const UNIFIED_ADDRESSING: u32 = 41;
    const HOST_REGISTER_SUPPORTED: u32 = 99;
    const MEMORY_POOLS_SUPPORTED: u32 = 115;
    call(|| match physical_index(device).map(|_| attribute)? {
        UNIFIED_ADDRESSING | HOST_REGISTER_SUPPORTED | MEMORY_POOLS_SUPPORTED => put(out, 1),
        _ => Err(Error::NotSupported),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(out: Out<usize>, device: c_int) -> Status {
    call(|| physical_index(device).and_then(|_| put(out, MEMORY_BYTES)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(out: Out<[u8; 16]>, device: c_int) -> Status {
    call(|| put(out, [0xd0 + physical_index(device)?; 16]))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(out: Out<[u8; 16]>, device: c_int) -> Status {
    cuDeviceGetUuid(out, device)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(out: *mut c_char, room: c_int, device: c_int) -> Status {
    // SAFETY: the caller gives `room` bytes at `out`.
    call(|| unsafe { put_text(out, room, &format!("Example GPU {}", physical_index(device)?)) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetPCIBusId(out: *mut c_char, room: c_int, device: c_int) -> Status {
    // SAFETY: the caller gives `room` bytes at `out`.
    call(|| unsafe {
        put_text(out, room, &format!("0000:{:02X}:00.0", 0x10 + physical_index(device)?))
    })
}

/// # Safety
/// `out` is null, or has `room` bytes.
unsafe fn put_text(out: *mut c_char, room: c_int, text: &str) -> Result {
    require(!out.is_null() && room > 0, Error::InvalidValue)?;
    let length = text.len().min(room as usize - 1);
    // SAFETY: the text and its terminator take at most `room` bytes.
    unsafe {
        ptr::copy_nonoverlapping(text.as_ptr().cast(), out, length);
        out.add(length).write(0);
    }
    Ok(())
}
