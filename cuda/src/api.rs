//! The driver's functions that we call, loaded from `libcuda.so.1` when first needed.
//!
//! cudarc's own loader will not do. It panics if a function is missing, and it tries `libcuda.so` first. That is also
//! the name of the toolkit's stub, which is often on the library path.

#![allow(non_snake_case, reason = "the names are the driver's")]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdeviceptr, CUevent, CUpointer_attribute, CUresult, CUstream,
    CUstreamCaptureMode, CUstreamCaptureStatus, CUuuid,
};

pub(crate) const LIBRARY: &str = "libcuda.so.1";

/// Why there is no table of functions.
pub(crate) enum LoadError {
    /// The loader's own words.
    Library(String),
    /// The name of a function that the library lacks.
    Function(&'static str),
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        struct Table {
            $($name: unsafe extern "C" fn($($type),*) -> CUresult,)*
        }

        fn fill(library: &'static libloading::Library) -> Result<Table, &'static str> {
            // SAFETY: each type is that of the function in cuda.h, and the library stays loaded.
            Ok(unsafe { Table { $($name: *library.get(stringify!($name)).map_err(|_| stringify!($name))?,)* } })
        }

        $(
            /// # Safety
            ///
            /// As the driver's manual says.
            pub(crate) unsafe fn $name($($argument: $type),*) -> CUresult {
                let Ok(table) = table() else { return CUresult::CUDA_ERROR_NOT_INITIALIZED };
                // SAFETY: the caller's promise.
                unsafe { (table.$name)($($argument),*) }
            }
        )*
    };
}

functions! {
    cuInit(flags: c_uint);
    cuGetErrorString(error: CUresult, words: *mut *const c_char);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, room: c_int, device: CUdevice);
    cuDeviceGetPCIBusId(id: *mut c_char, room: c_int, device: CUdevice);
    cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut c_uint, active: *mut c_int);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuCtxGetCurrent(context: *mut CUcontext);
    cuCtxGetDevice(device: *mut CUdevice);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventQuery(event: CUevent);
    cuEventSynchronize(event: CUevent);
    cuEventDestroy_v2(event: CUevent);
    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus);
    cuStreamSynchronize(stream: CUstream);
    cuStreamDestroy_v2(stream: CUstream);
    cuPointerGetAttribute(value: *mut c_void, which: CUpointer_attribute, address: CUdeviceptr);
    cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize);
    cuMemFree_v2(address: CUdeviceptr);
    cuMemHostRegister_v2(start: *mut c_void, bytes: usize, flags: c_uint);
    cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream);
}

/// Loads the library, if that has not been tried.
pub(crate) fn load() -> Result<(), &'static LoadError> {
    table().map(drop)
}

fn table() -> Result<&'static Table, &'static LoadError> {
    static TABLE: OnceLock<Result<Table, LoadError>> = OnceLock::new();
    let load = || {
        // SAFETY: it runs the driver's initialisers, which is what the caller has asked for.
        let library = unsafe { libloading::Library::new(LIBRARY) }.map_err(|error| {
            LoadError::Library(std::error::Error::source(&error).unwrap_or(&error).to_string())
        })?;
        fill(Box::leak(Box::new(library))).map_err(LoadError::Function)
    };
    TABLE.get_or_init(load).as_ref()
}
