//! The GPUs that this process can see.

use std::ffi::CStr;

use cudarc::driver::sys;
use ringway_base::{Fault, text};

use crate::api;
use crate::driver::{self, check};

/// One GPU.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// Its number in this process, which `CUDA_VISIBLE_DEVICES` changes.
    pub ordinal: usize,
    /// Its model.
    pub name: String,
    /// `GPU-` and its UUID, which is the same in every process.
    pub uuid: String,
    /// Its address on the bus.
    pub pci: String,
    /// All of its memory.
    pub memory_bytes: usize,
}

/// Starts the driver and lists them. It makes no context.
pub fn gpus() -> Result<Vec<Gpu>, Fault> {
    driver::start()?;
    let mut count = 0;
    // SAFETY: it writes one value.
    check("count the GPUs", unsafe { api::cuDeviceGetCount(&mut count) })?;
    (0..count).map(describe).collect()
}

fn describe(ordinal: i32) -> Result<Gpu, Fault> {
    let (mut device, mut name, mut pci, mut memory_bytes) = (0, [0u8; 256], [0u8; 32], 0);
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    let ask = |result| check("describe a GPU", result);
    // SAFETY: each writes one value, or at most as many bytes as it is told.
    unsafe {
        ask(api::cuDeviceGet(&mut device, ordinal))?;
        ask(api::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
        ask(api::cuDeviceGetPCIBusId(pci.as_mut_ptr().cast(), pci.len() as i32, device))?;
        ask(api::cuDeviceGetUuid_v2(&mut uuid, device))?;
        ask(api::cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
    }
    let words = |bytes| {
        let string = CStr::from_bytes_until_nul(bytes).unwrap_or_default();
        text::printable(&string.to_string_lossy(), 128)
    };
    let hex: String = uuid.bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    let uuid = ["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
    Ok(Gpu { ordinal: ordinal as usize, name: words(&name), uuid, pci: words(&pci), memory_bytes })
}
