//! The part of the mock that is linked into a test. The state is in the copy that was loaded as `libcuda.so.1`, so
//! these functions reach it through the loader.

use std::ffi::CStr;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs, mem};

use crate::probes::{Counter, Failure};

const LIBRARY: &str = "libringway_cuda_mock.so";

/// A folder in which the mock driver is `libcuda.so.1`, and `libcuda.so` for cudarc. It is made beside the running test, which is where
/// Cargo puts the library.
pub fn folder() -> PathBuf {
    let library = env::current_exe().unwrap().with_file_name(LIBRARY);
    assert!(library.exists(), "{} is missing", library.display());
    let folder = library.with_file_name("mock");
    fs::create_dir_all(&folder).unwrap();
    for name in ["libcuda.so.1", "libcuda.so"] {
        let linked = symlink(Path::new("..").join(LIBRARY), folder.join(name));
        assert!(
            linked.err().is_none_or(|error| error.kind() == ErrorKind::AlreadyExists),
            "{folder:?}"
        );
    }
    folder
}

/// Reads a counter. This loads the mock driver, but does not initialise it.
pub fn count(counter: Counter) -> usize {
    // SAFETY: this is the function's type.
    unsafe { function::<extern "C" fn(Counter) -> usize>(c"cuMockCount")(counter) }
}

/// Lets `successes` more calls succeed, and makes the one after them fail.
pub fn inject(failure: Failure, successes: usize) {
    // SAFETY: this is the function's type.
    unsafe { function::<extern "C" fn(Failure, usize)>(c"cuMockInject")(failure, successes) }
}

/// Queues work on a `CUstream` that fails as a kernel with an illegal address does.
pub fn fail_stream(stream: usize) {
    // SAFETY: this is the function's type.
    let fail = unsafe { function::<extern "C" fn(usize) -> u32>(c"cuMockFailStream") };
    assert_eq!(fail(stream), 0);
}

/// # Safety
/// `F` is the type of a pointer to the function `name`.
unsafe fn function<F>(name: &CStr) -> F {
    // SAFETY: both names end in a zero, and the library is never closed.
    let address = unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "the mock driver is not in LD_LIBRARY_PATH");
        libc::dlsym(library, name.as_ptr())
    };
    assert!(!address.is_null(), "this libcuda.so.1 is not the mock driver");
    // SAFETY: the caller names the type.
    unsafe { mem::transmute_copy(&address) }
}
