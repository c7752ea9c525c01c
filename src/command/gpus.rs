//! The GPUs that this process can see.

use serde::{Deserialize, Serialize};

/// Part of the JSON of `ringway bench`.
#[derive(Deserialize, Serialize)]
pub struct Gpu {
    pub ordinal: usize,
    pub name: String,
    pub uuid: String,
    pub pci: String,
    pub memory_bytes: usize,
}

/// At least one, or why there is none. This starts the driver, but makes no context.
#[cfg(feature = "cuda")]
pub fn list() -> Result<Vec<Gpu>, String> {
    let found = ringway_cuda::gpus().map_err(|fault| fault.text)?;
    if found.is_empty() {
        return Err("the CUDA driver lists no device".into());
    }
    let describe = |gpu: ringway_cuda::Gpu| Gpu {
        ordinal: gpu.ordinal,
        name: gpu.name,
        uuid: gpu.uuid,
        pci: gpu.pci,
        memory_bytes: gpu.memory_bytes,
    };
    Ok(found.into_iter().map(describe).collect())
}

#[cfg(not(feature = "cuda"))]
pub fn list() -> Result<Vec<Gpu>, String> {
    Err("this ringway was built without the `cuda` feature".into())
}
