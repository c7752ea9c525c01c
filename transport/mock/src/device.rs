//! Adapters, their tables and their memory regions. Each has one port.
//!
//! Here and in the other modules, an exported function is sound if its caller keeps to libibverbs' manual.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::fmt::Display;
use std::fs::{self, File};
use std::io::Write;
use std::net::Ipv6Addr;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::RwLock;

use crate::{Object, abi, completions, queue_pair};

pub(crate) type Context = Object<abi::Context, Arc<Adapter>>;
type Device = Object<abi::Device, String>;
type Region = Object<abi::Mr, Arc<Adapter>>;

pub(crate) struct Adapter {
    pub(crate) name: String,
    /// The addresses and the access flags of each region, by key.
    pub(crate) regions: RwLock<BTreeMap<u32, (Range<usize>, c_int)>>,
}

fn root() -> PathBuf {
    std::env::var_os("SYSFS_PATH").expect("the mock needs SYSFS_PATH").into()
}

impl Adapter {
    pub(crate) fn read(&self, file: &str) -> String {
        let path = root().join("class/infiniband").join(&self.name).join(file);
        fs::read_to_string(path).unwrap_or_default().trim().into()
    }

    pub(crate) fn log(&self, event: &str, details: impl Display) {
        let mut log = File::options().create(true).append(true).open(root().join("log")).unwrap();
        log.write_all(format!("{event} {} {details}\n", self.name).as_bytes()).unwrap();
    }

    pub(crate) fn is_active(&self) -> bool {
        self.read("ports/1/state") == "4: ACTIVE"
    }

    pub(crate) fn lid(&self) -> u16 {
        self.hex("ports/1/lid")
    }

    pub(crate) fn gid(&self, index: impl Display) -> [u8; 16] {
        self.read(&format!("ports/1/gids/{index}"))
            .parse()
            .map_or([0; 16], |gid: Ipv6Addr| gid.octets())
    }

    pub(crate) fn pkey(&self, index: impl Display) -> u16 {
        self.hex(&format!("ports/1/pkeys/{index}"))
    }

    fn hex(&self, file: &str) -> u16 {
        u16::from_str_radix(self.read(file).trim_start_matches("0x"), 16).unwrap_or(0)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

/// The devices are in order of name, and are never freed.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_list(count: &mut c_int) -> *mut *mut abi::Device {
    let entries = fs::read_dir(root().join("class/infiniband")).unwrap();
    let mut names =
        Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    let device = |name: &String| {
        let raw = Device::create(name.clone());
        // SAFETY: it has just been made, and zeroes are a value of it.
        unsafe { &mut (*raw).name }
            .iter_mut()
            .zip(name.bytes())
            .for_each(|(to, byte)| *to = byte as _);
        raw
    };
    *count = names.len() as c_int;
    Vec::from_iter(names.iter().map(device)).leak().as_mut_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(_: *mut *mut abi::Device) {}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_open_device(device: *mut abi::Device) -> *mut abi::Context {
    // SAFETY: the device is from the list, and the context has just been made.
    unsafe {
        let adapter = Adapter { name: Device::state(device).clone(), regions: RwLock::default() };
        adapter.log("open", "");
        let raw = Context::create(Arc::new(adapter));
        (&raw mut (*raw).ops.poll_cq).write(completions::poll_cq);
        (&raw mut (*raw).ops.req_notify_cq).write(completions::req_notify_cq);
        (&raw mut (*raw).ops.post_send).write(queue_pair::post_send);
        (&raw mut (*raw).ops.post_recv).write(queue_pair::post_recv);
        ((*raw).cmd_fd, (*raw).async_fd) = (-1, -1);
        raw
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut abi::Context) -> c_int {
    // SAFETY: it is open.
    let adapter = unsafe { Context::destroy(context) };
    assert!(adapter.regions.read().is_empty(), "a region outlives its context");
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port(
    context: *mut abi::Context,
    number: u8,
    port: &mut abi::PortAttr,
) -> c_int {
    // SAFETY: it is open.
    let adapter = unsafe { Context::state(context) };
    port.state = if adapter.is_active() { abi::PORT_ACTIVE } else { abi::PORT_DOWN };
    (port.active_mtu, port.gid_tbl_len, port.pkey_tbl_len) = (abi::MTU_4096, 255, 8);
    port.lid = adapter.lid();
    port.link_layer = if port.lid == 0 { abi::LINK_LAYER_ETHERNET } else { 1 };
    if number == 1 { 0 } else { libc::EINVAL }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid(
    context: *mut abi::Context,
    _: u8,
    index: c_int,
    gid: &mut abi::Gid,
) -> c_int {
    // SAFETY: it is open.
    gid.0 = unsafe { Context::state(context) }.gid(index);
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_pkey(
    context: *mut abi::Context,
    _: u8,
    index: c_int,
    key: &mut u16,
) -> c_int {
    // SAFETY: it is open.
    *key = unsafe { Context::state(context) }.pkey(index).to_be();
    0
}

/// A context is its own protection domain.
#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: *mut abi::Context) -> *mut abi::Pd {
    context.cast()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dealloc_pd(_: *mut abi::Pd) -> c_int {
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(
    domain: *mut abi::Pd,
    start: *mut c_void,
    len: usize,
    access: c_int,
) -> *mut abi::Mr {
    static NEXT_KEY: AtomicU32 = AtomicU32::new(1);
    // SAFETY: the domain is alive, and the region has just been made.
    unsafe {
        let (adapter, key) = (Context::state(domain.cast()), NEXT_KEY.fetch_add(1, Relaxed));
        adapter.regions.write().insert(key, (start as usize..start as usize + len, access));
        let raw = Region::create(Arc::clone(adapter));
        ((*raw).lkey, (*raw).rkey) = (key, !key);
        raw
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(region: *mut abi::Mr) -> c_int {
    // SAFETY: it is registered.
    let (key, adapter) = unsafe { ((*region).lkey, Region::destroy(region)) };
    adapter.regions.write().remove(&key);
    0
}
