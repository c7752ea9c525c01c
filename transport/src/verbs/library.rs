//! The table of libibverbs' functions. By default it is loaded when first needed, so that one binary
//! serves hosts with the library and without.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use super::abi::{CompChannel, Context, Cq, Device, Gid, Mr, Pd, PortAttr, Qp, QpAttr, QpInitAttr};

macro_rules! table {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(super) struct Library {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        #[cfg(not(feature = "rdma-sys"))]
        fn load() -> Result<Library, String> {
            let why = |error: libloading::Error| {
                std::error::Error::source(&error).map_or(error.to_string(), |cause| cause.to_string())
            };
            // SAFETY: libibverbs' initialisers only set up its own state.
            let file = unsafe { libloading::Library::new("libibverbs.so.1") }.map_err(why)?;
            let file = Box::leak(Box::new(file));
            // SAFETY: each type is that of the function in the header, and the file stays loaded.
            Ok(unsafe { Library { $($name: *file.get(stringify!($name)).map_err(why)?,)* } })
        }

        #[cfg(feature = "rdma-sys")]
        fn load() -> Result<Library, String> {
            // SAFETY: the types differ only in whose declaration of a structure they point to, and
            // `linked` checks that the two agree.
            Ok(unsafe { Library { $(
                $name: std::mem::transmute::<*const (), unsafe extern "C" fn($($argument),*) $(-> $result)?>(
                    rdma_sys::$name as *const (),
                ),
            )* } })
        }
    };
}

table! {
    ibv_fork_init() -> c_int;
    ibv_get_device_list(*mut c_int) -> *mut *mut Device;
    ibv_free_device_list(*mut *mut Device);
    ibv_open_device(*mut Device) -> *mut Context;
    ibv_close_device(*mut Context) -> c_int;
    ibv_query_port(*mut Context, u8, *mut PortAttr) -> c_int;
    ibv_query_gid(*mut Context, u8, c_int, *mut Gid) -> c_int;
    ibv_query_pkey(*mut Context, u8, c_int, *mut u16) -> c_int;
    ibv_alloc_pd(*mut Context) -> *mut Pd;
    ibv_dealloc_pd(*mut Pd) -> c_int;
    ibv_reg_mr(*mut Pd, *mut c_void, usize, c_int) -> *mut Mr;
    ibv_dereg_mr(*mut Mr) -> c_int;
    ibv_create_comp_channel(*mut Context) -> *mut CompChannel;
    ibv_destroy_comp_channel(*mut CompChannel) -> c_int;
    ibv_create_cq(*mut Context, c_int, *mut c_void, *mut CompChannel, c_int) -> *mut Cq;
    ibv_destroy_cq(*mut Cq) -> c_int;
    ibv_get_cq_event(*mut CompChannel, *mut *mut Cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut Cq, c_uint);
    ibv_create_qp(*mut Pd, *mut QpInitAttr) -> *mut Qp;
    ibv_modify_qp(*mut Qp, *mut QpAttr, c_int) -> c_int;
    ibv_destroy_qp(*mut Qp) -> c_int;
    ibv_wc_status_str(u32) -> *const c_char;
}

/// The table of functions, or the loader's error.
pub(super) fn library() -> Result<&'static Library, &'static str> {
    static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
    let ready = |library: &Library| {
        // `ibv_fork_init` hides every registered page of the process from children. Call it only on a kernel where
        // a fork would otherwise leave the adapter with pages that the parent no longer maps. It fails only if the
        // program has already registered memory, and so has made its own choice.
        if !kernel_copies_pinned_pages() {
            // SAFETY: it takes no arguments, and may be called at any time.
            unsafe { (library.ibv_fork_init)() };
        }
    };
    LIBRARY.get_or_init(|| load().inspect(ready)).as_ref().map_err(String::as_str)
}

/// Whether a fork gives the child a copy of the pages that are pinned, as it does from Linux 5.12 on.
fn kernel_copies_pinned_pages() -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let version: Vec<u32> =
        release.split(['.', '-']).map_while(|number| number.parse().ok()).collect();
    version[..] >= [5, 12][..]
}
