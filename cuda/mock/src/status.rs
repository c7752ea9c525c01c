//! The driver's error codes, and the way that its functions return.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use crate::device;

pub type Result<T = ()> = std::result::Result<T, Error>;

/// A `CUresult`.
pub type Status = u32;

/// Where the caller wants a result, or null.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

macro_rules! errors {
    ($($error:ident = $code:literal, $name:literal, $text:literal;)*) => {
        #[derive(Clone, Copy)]
        pub enum Error {
            $($error = $code,)*
        }

        fn name_and_text(status: Status) -> Result<(&'static CStr, &'static CStr)> {
            match status {
                0 => Ok((c"CUDA_SUCCESS", c"no error")),
                $($code => Ok(($name, $text)),)*
                _ => Err(Error::InvalidValue),
            }
        }
    };
}

errors! {
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE", c"invalid argument";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED", c"initialization error";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE", c"no CUDA-capable device is detected";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE", c"invalid device ordinal";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT", c"invalid device context";
    Uncorrectable = 214, c"CUDA_ERROR_ECC_UNCORRECTABLE", c"uncorrectable ECC error encountered";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE", c"invalid resource handle";
    IllegalState = 401, c"CUDA_ERROR_ILLEGAL_STATE", c"the operation cannot be performed in the present state";
    NotReady = 600, c"CUDA_ERROR_NOT_READY", c"device not ready";
    IllegalAddress = 700, c"CUDA_ERROR_ILLEGAL_ADDRESS", c"an illegal memory access was encountered";
    ContextDestroyed = 709, c"CUDA_ERROR_CONTEXT_IS_DESTROYED", c"context is destroyed";
    AlreadyRegistered = 712, c"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED", c"part or all of the requested memory range is already mapped";
    NotRegistered = 713, c"CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED", c"pointer does not correspond to a registered memory region";
    NotSupported = 801, c"CUDA_ERROR_NOT_SUPPORTED", c"operation not supported";
    Capturing = 900, c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", c"operation not permitted when stream is capturing";
    Unknown = 999, c"CUDA_ERROR_UNKNOWN", c"unknown error";
}

/// Runs the body of a function that needs `cuInit` to have succeeded.
pub fn call(body: impl FnOnce() -> Result) -> Status {
    status(device::machine().and_then(|_| body()))
}

pub fn status(result: Result) -> Status {
    result.map_or_else(|error| error as Status, |()| 0)
}

pub fn put<T>(out: Out<T>, value: T) -> Result {
    out.ok_or(Error::InvalidValue)?.write(value);
    Ok(())
}

pub fn require(holds: bool, otherwise: Error) -> Result {
    if holds { Ok(()) } else { Err(otherwise) }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(error: Status, out: Out<*const c_char>) -> Status {
    status(name_and_text(error).and_then(|(name, _)| put(out, name.as_ptr())))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(error: Status, out: Out<*const c_char>) -> Status {
    status(name_and_text(error).and_then(|(_, text)| put(out, text.as_ptr())))
}
