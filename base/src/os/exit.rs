//! Running a function when the process exits.

#![allow(unsafe_code)]

use nix::libc;

/// Has `handler` called on `exit` and on return from `main`, also in a child that is forked later.
/// The exiting thread's thread-local values are gone by then, and other threads still run.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: `handler` is a safe function with the signature that `atexit` asks for. If it is in a
    // shared library that is unloaded, libc calls it then, and not afterwards.
    unsafe { libc::atexit(handler) };
}
