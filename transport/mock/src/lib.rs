//! A mock of `libibverbs.so.1`, for hosts and providers that Soft-RoCE cannot stand for.
//!
//! A process gets the mock by having [`folder`] in `LD_LIBRARY_PATH`. Its adapters are those that the folder in
//! `SYSFS_PATH` describes in the kernel's own layout, and each also has these files:
//!
//! | File | Meaning |
//! |---|---|
//! | `provider` | Whose capabilities its queue pairs get: `mlx5`, `hfi1`, `hns`, `irdma`, or the made-up `shallow` |
//! | `switch` | Only adapters with the same name here reach each other |
//!
//! Queue pairs are threads that talk over Unix sockets, so memory is read and written some time after a request is
//! posted, and every key is checked. What happens is appended to the file `log` in `SYSFS_PATH`:
//!
//! | Line | Meaning |
//! |---|---|
//! | `open DEVICE` | A context was opened. |
//! | `connect DEVICE tc=0 sl=0 timeout=18 retries=6 pkey=0` | A queue pair became ready to send. |
//! | `write DEVICE BYTES REGION_BYTES` | A write arrived in a memory region of that length. |

#![allow(unsafe_code, reason = "it exports a C interface")]

#[allow(dead_code, reason = "the mock needs only some of it")]
#[path = "../../src/verbs/abi.rs"]
mod abi;
mod completions;
mod device;
mod queue_pair;
mod wire;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

const LIBRARY: &str = "libringway_verbs_mock.so";

/// A folder in which the mock is `libibverbs.so.1`. It is made beside the running test, which is where Cargo puts the
/// library.
pub fn folder() -> PathBuf {
    let folder = std::env::current_exe().unwrap().with_file_name("verbs-mock");
    std::fs::create_dir_all(&folder).unwrap();
    let linked =
        std::os::unix::fs::symlink(Path::new("..").join(LIBRARY), folder.join("libibverbs.so.1"));
    assert!(linked.err().is_none_or(|error| error.kind() == ErrorKind::AlreadyExists));
    folder
}

/// One of the library's structures, followed by what the mock keeps for it.
#[repr(C)]
struct Object<A, T> {
    abi: std::mem::MaybeUninit<A>,
    state: T,
}

impl<A, T> Object<A, T> {
    /// Returns a structure of zeroes, which the caller fills in.
    fn create(state: T) -> *mut A {
        Box::into_raw(Box::new(Self { abi: std::mem::MaybeUninit::zeroed(), state })).cast()
    }

    /// # Safety
    ///
    /// `raw` is from [`create`](Self::create) of this type, and is not destroyed meanwhile.
    unsafe fn state<'a>(raw: *mut A) -> &'a T {
        // SAFETY: the caller's promise.
        unsafe { &(*raw.cast::<Self>()).state }
    }

    /// # Safety
    ///
    /// As for [`state`](Self::state), and `raw` is not used again.
    unsafe fn destroy(raw: *mut A) -> T {
        // SAFETY: the caller's promise.
        unsafe { Box::from_raw(raw.cast::<Self>()) }.state
    }
}

/// Sets `errno`, as a call does that returns null.
fn refuse<T>(code: i32) -> *mut T {
    // SAFETY: it is this thread's own variable.
    unsafe { *libc::__errno_location() = code };
    std::ptr::null_mut()
}
