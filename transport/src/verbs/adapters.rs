//! One rank's RDMA adapters, and the memory that it locks for them.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::libc;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use parking_lot::Mutex;
use ringway_base::os::fork::Epoch;

use super::adapter::{Adapter, Sizes, addresses};
use super::device::Device;
use super::filter::Filter;
use super::library::library;
use super::port::Port;
use super::stream::{Address, Stream};
use super::survey::{Unavailable, survey};
use crate::interface::Policy;
use crate::sys::page_bytes;

/// The most verbs connections that a rank may have. Each has buffers of its own.
const MAX_LINKS: usize = 256;
/// How long the list of ports is cached. Ports go down, and GID tables change.
const PORTS_TTL: Duration = Duration::from_secs(5);
/// With these sizes, 16 links over eight adapters fit in the usual `ulimit -l` of 8 MiB.
const SMALL: Sizes = Sizes { ring: 256 << 10, staging: 128 << 10, queue: 1024 };
/// This ring holds 20 µs of 400 Gbit/s, which is several round trips, and takes a whole segment in one write. A
/// rank's first `LARGE_LINKS` links get these sizes, if `ulimit -l` is at least `LARGE_LIMIT_BYTES`.
const LARGE: Sizes = Sizes { ring: 1 << 20, staging: 512 << 10, queue: 4096 };
const LARGE_LINKS: usize = 16;
const LARGE_LIMIT_BYTES: u64 = 64 << 20;

/// The adapters that a rank may use. Each is opened when it is first needed.
pub struct Adapters {
    pub(super) filter: Filter,
    interfaces: Policy,
    sizes: Sizes,
    ports: Mutex<(Instant, Vec<Port>)>,
    adapters: Mutex<BTreeMap<String, Arc<Adapter>>>,
    /// Each stream holds a clone, so the reference count gives the number of links.
    links: Arc<()>,
}

/// While this exists, the adapters send from the buffer directly, without a copy.
pub struct Registration {
    adapters: Vec<Arc<Adapter>>,
    end: usize,
    epoch: Epoch,
}

impl Adapters {
    /// Finds the ports, and checks that a stream can be created on one. An error has the reason's kind and its full
    /// text.
    pub fn open(filter: &Filter, interfaces: &Policy) -> Result<Self, (Unavailable, String)> {
        let ports = survey(filter, interfaces)?;
        let large = lock_limit().is_none_or(|limit| limit >= LARGE_LIMIT_BYTES);
        let adapters = Self {
            filter: filter.clone(),
            interfaces: interfaces.clone(),
            sizes: if large { LARGE } else { SMALL },
            ports: Mutex::new((Instant::now(), ports.clone())),
            adapters: Mutex::default(),
            links: Arc::default(),
        };
        let mut reasons = Vec::new();
        for port in &ports {
            match port.unused.clone().ok_or_else(|| adapters.stream(&port.device, port.number)) {
                Err(Ok(_)) => return Ok(adapters),
                Err(Err(refusal @ (Unavailable::LockedMemory, _))) => return Err(refusal),
                Ok(why) | Err(Err((_, why))) => reasons.push(format!("{}: {why}", port.name())),
            }
        }
        reasons.truncate(8);
        Err((Unavailable::Port, format!("{} ({})", Unavailable::Port, reasons.join("; "))))
    }

    /// The speed of the fastest port in Mbit/s, or 0.
    pub fn mbps(&self) -> u32 {
        self.ports().iter().map(|port| port.mbps).max().unwrap_or(0)
    }

    /// Registers a buffer with every adapter that links may use. Only the pages that lie wholly within the buffer
    /// are registered, so that a forked child keeps the data around it. Returns `None` if there is no such page. It
    /// fails if too little locked memory would remain for `links` links.
    ///
    /// # Safety
    ///
    /// The buffer stays allocated until the registration is dropped. An adapter would go on sending the old pages.
    pub unsafe fn register(
        &self,
        buffer: &[u8],
        links: usize,
    ) -> Result<Option<Registration>, String> {
        let (Range { start, end }, page) = (addresses(buffer), page_bytes());
        let pages = start.next_multiple_of(page)..end - end % page;
        if pages.is_empty() {
            return Ok(None);
        }
        let mut registration =
            Registration { adapters: Vec::new(), end: pages.end, epoch: Epoch::now() };
        let mut devices: Vec<_> = self.ports().into_iter().map(|port| port.device).collect();
        devices.dedup();
        // Links are opened on demand and matter more than a registration, so leave room for them.
        let need = self.need(links.max(Arc::strong_count(&self.links) - 1))
            + (pages.len() * devices.len()) as u64;
        if lock_limit().is_some_and(|limit| need > limit) && !may_exceed_lock_limit() {
            return Err(refusal("", &io::Error::from_raw_os_error(libc::ENOMEM), need).1);
        }
        for name in &devices {
            let explain = |error| refusal(name, &error, need).1;
            let adapter = self.adapter(name).map_err(explain)?;
            // SAFETY: the adapter only reads it.
            let region =
                unsafe { adapter.device.register(pages.clone(), false) }.map_err(explain)?;
            adapter.buffers.write().insert(pages.end, (pages.start, region));
            registration.adapters.push(adapter);
        }
        Ok(Some(registration))
    }

    /// The ports that may be used now, with only the GIDs that may. It may block.
    pub(super) fn ports(&self) -> Vec<Port> {
        let mut known = self.ports.lock();
        if known.0.elapsed() > PORTS_TTL {
            *known = (Instant::now(), survey(&self.filter, &self.interfaces).unwrap_or_default());
        }
        let mut ports: Vec<_> =
            known.1.iter().filter(|port| port.unused.is_none()).cloned().collect();
        ports.iter_mut().for_each(|port| port.gids.retain(|gid| gid.allowed));
        ports
    }

    /// Creates a stream that is not connected yet. It may block.
    pub(super) fn stream(
        &self,
        device: &str,
        port: u8,
    ) -> Result<(Stream, Address), (Unavailable, String)> {
        let count = Arc::clone(&self.links);
        let links = Arc::strong_count(&count) - 1;
        if links > MAX_LINKS {
            return Err((Unavailable::Port, format!("a rank has at most {MAX_LINKS} verbs links")));
        }
        let small = Sizes { queue: self.sizes.queue, ..SMALL };
        let sizes = if links <= LARGE_LINKS { self.sizes } else { small };
        let made =
            self.adapter(device).and_then(|adapter| Stream::new(adapter, port, sizes, count));
        made.map_err(|error| refusal(device, &error, self.need(links)))
    }

    /// An estimate of the locked memory that `links` links and the registered buffers need.
    fn need(&self, links: usize) -> u64 {
        let adapters = self.adapters.lock();
        let buffers: usize = adapters.values().map(|adapter| adapter.registered_bytes()).sum();
        self.sizes.locked(links, adapters.len()) + buffers as u64
    }

    fn adapter(&self, name: &str) -> io::Result<Arc<Adapter>> {
        let mut adapters = self.adapters.lock();
        if !adapters.contains_key(name) {
            let device = Device::open(library().map_err(io::Error::other)?, name)?;
            adapters.insert(name.into(), Arc::new(Adapter::new(device)));
        }
        Ok(Arc::clone(&adapters[name]))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let adapters = std::mem::take(&mut self.adapters);
        if !self.epoch.is_current() {
            return std::mem::forget(adapters);
        }
        for adapter in adapters {
            // Deregistering is slow, so release the lock first: the streams need it to write.
            let buffer = adapter.buffers.write().remove(&self.end);
            drop(buffer);
        }
    }
}

/// How many bytes this process may lock, unless there is no limit.
pub fn lock_limit() -> Option<u64> {
    let (soft, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    (soft != RLIM_INFINITY).then_some(soft)
}

/// Whether this process has `CAP_IPC_LOCK`.
fn may_exceed_lock_limit() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    mask.is_some_and(|mask| u64::from_str_radix(mask.trim(), 16).is_ok_and(|m| m >> 14 & 1 == 1))
}

/// Explains an adapter's `error`, given that the rank needs `need` bytes of locked memory in all.
fn refusal(device: &str, error: &io::Error, need: u64) -> (Unavailable, String) {
    match (error.raw_os_error(), lock_limit()) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => {
            let (limit, need) = (limit >> 10, need.div_ceil(1 << 10));
            let text = format!(
                "`ulimit -l` allows {limit} KiB of locked memory, and about {need} KiB are needed"
            );
            (Unavailable::LockedMemory, text)
        }
        _ => (Unavailable::Port, format!("{device} refused: {error}")),
    }
}

#[test]
fn sixteen_links_fit_in_the_usual_limit() {
    assert!(SMALL.locked(16, 8) <= 8 << 20);
}
