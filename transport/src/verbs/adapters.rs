//! One rank's RDMA devices, and the memory that it locks for them.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{fmt, io};

use bincode::{Decode, Encode};
use nix::libc;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use parking_lot::{Mutex, RwLock};
use ringway_base::os::fork::Epoch;

use super::device::{Device, Region};
use super::library::library;
use super::port::Port;
use super::queue::{ENTRY_BYTES, Queue, Seat};
use super::stream::{Address, Stream};
use super::{Filter, survey};
use crate::interface::Policy;
use crate::sys::page_bytes;

/// The most links of a rank. Each has a buffer of its own.
const MAX_LINKS: usize = 256;
/// Ports go down and GID tables change, so a link that is made later than this looks again.
const SURVEY_LASTS: Duration = Duration::from_secs(5);
/// About what an adapter pins for a queue pair.
const PAIR_BYTES: usize = 64 << 10;
/// With these, 16 links over eight adapters fit in the usual limit of 8 MiB.
const FRUGAL: Sizes = Sizes { ring: 256 << 10, staging: 128 << 10, queue: 1024 };
/// This ring holds 20 µs of 400 Gbit/s, several round trips, and takes writes of a whole segment. A rank's first
/// links get it, if the limit is high.
const ROOMY: Sizes = Sizes { ring: 1 << 20, staging: 512 << 10, queue: 4096 };
const ROOMY_LINKS: usize = 16;
const ROOMY_LIMIT_BYTES: u64 = 64 << 20;

/// Why a rank offers no verbs, in a form that all ranks can hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[allow(missing_docs, reason = "`Display` says what each means")]
pub enum Lack {
    #[default]
    Device,
    Library,
    Driver,
    Port,
    LockedMemory,
    Allowed,
    LoopbackJob,
}

/// The devices that a rank may use. They are opened as they are needed.
pub struct Adapters {
    pub(super) filter: Filter,
    interfaces: Policy,
    sizes: Sizes,
    ports: Mutex<(Instant, Vec<Port>)>,
    adapters: Mutex<BTreeMap<String, Arc<Adapter>>>,
    /// It has a clone for each link.
    links: Arc<()>,
}

/// The buffers of one link.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub(super) ring: usize,
    pub(super) staging: usize,
    /// The entries of a completion queue, which several links share.
    pub(super) queue: usize,
}

/// An open device, and what its links share.
pub(super) struct Adapter {
    pub(super) device: Arc<Device>,
    queues: Mutex<Vec<Weak<Queue>>>,
    /// The users' buffers by their end, with their start.
    buffers: RwLock<BTreeMap<usize, (usize, Region)>>,
}

/// While this exists, links send a buffer from where it lies.
pub struct Registration {
    adapters: Vec<Arc<Adapter>>,
    end: usize,
    epoch: Epoch,
}

impl Adapters {
    /// Finds the ports, and checks that a link can be made on one. An error says why not, in short and in full.
    pub fn open(filter: &Filter, interfaces: &Policy) -> Result<Self, (Lack, String)> {
        let ports = survey(filter, interfaces)?;
        let roomy = lock_limit().is_none_or(|limit| limit >= ROOMY_LIMIT_BYTES);
        let adapters = Self {
            filter: filter.clone(),
            interfaces: interfaces.clone(),
            sizes: if roomy { ROOMY } else { FRUGAL },
            ports: Mutex::new((Instant::now(), ports.clone())),
            adapters: Mutex::default(),
            links: Arc::default(),
        };
        let mut reasons = Vec::new();
        for port in &ports {
            match port.unused.clone().ok_or_else(|| adapters.stream(&port.device, port.number)) {
                Err(Ok(_)) => return Ok(adapters),
                Err(Err(refusal @ (Lack::LockedMemory, _))) => return Err(refusal),
                Ok(why) | Err(Err((_, why))) => reasons.push(format!("{}: {why}", port.name())),
            }
        }
        reasons.truncate(8);
        Err((Lack::Port, format!("{} ({})", Lack::Port, reasons.join("; "))))
    }

    /// The speed of the fastest port in Mbit/s, or 0.
    pub fn mbps(&self) -> u32 {
        self.ports().iter().map(|port| port.mbps).max().unwrap_or(0)
    }

    /// Pins a buffer for every device that links may use. Only the pages that lie wholly within it are
    /// taken, so that its neighbours are not kept from a forked child. `None` if there are none.
    /// It leaves room for so many `links`.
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
        // Links are made late, and matter more.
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
        if known.0.elapsed() > SURVEY_LASTS {
            *known = (Instant::now(), survey(&self.filter, &self.interfaces).unwrap_or_default());
        }
        let mut ports: Vec<_> =
            known.1.iter().filter(|port| port.unused.is_none()).cloned().collect();
        ports.iter_mut().for_each(|port| port.gids.retain(|gid| gid.allowed));
        ports
    }

    /// A link's end that is not connected yet. It may block.
    pub(super) fn stream(
        &self,
        device: &str,
        port: u8,
    ) -> Result<(Stream, Address), (Lack, String)> {
        let count = Arc::clone(&self.links);
        let links = Arc::strong_count(&count) - 1;
        if links > MAX_LINKS {
            return Err((Lack::Port, format!("a rank has at most {MAX_LINKS} verbs links")));
        }
        let sizes = if links <= ROOMY_LINKS {
            self.sizes
        } else {
            Sizes { queue: self.sizes.queue, ..FRUGAL }
        };
        let made =
            self.adapter(device).and_then(|adapter| Stream::new(adapter, port, sizes, count));
        made.map_err(|error| refusal(device, &error, self.need(links)))
    }

    /// About how much locked memory so many links take, with the buffers that are registered.
    fn need(&self, links: usize) -> u64 {
        let adapters = self.adapters.lock();
        let buffers: usize = adapters.values().map(|adapter| adapter.registered_bytes()).sum();
        self.sizes.locked(links, adapters.len()) + buffers as u64
    }

    fn adapter(&self, name: &str) -> io::Result<Arc<Adapter>> {
        let mut adapters = self.adapters.lock();
        if !adapters.contains_key(name) {
            let device = Device::open(library().map_err(io::Error::other)?, name)?;
            let adapter = Adapter { device, queues: Mutex::default(), buffers: RwLock::default() };
            adapters.insert(name.into(), Arc::new(adapter));
        }
        Ok(Arc::clone(&adapters[name]))
    }
}

impl Sizes {
    /// About how much memory so many links lock, over so many adapters.
    fn locked(self, links: usize, adapters: usize) -> u64 {
        let queues = links.min(adapters + links / Queue::seats(self.queue));
        (queues * self.queue * ENTRY_BYTES + links * (self.ring + self.staging + PAIR_BYTES)) as u64
    }
}

impl Adapter {
    /// A seat at one of its queues, which is made if all are full.
    pub(super) fn seat(&self, entries: usize) -> io::Result<Seat> {
        let mut queues = self.queues.lock();
        queues.retain(|queue| queue.strong_count() > 0);
        if let Some(seat) = queues.iter().find_map(|queue| queue.upgrade()?.seat()) {
            return Ok(seat);
        }
        let queue = Queue::new(&self.device, entries)?;
        queues.push(Arc::downgrade(&queue));
        queue.seat().ok_or_else(|| io::Error::other("a new completion queue has no room"))
    }

    /// The first run of `bytes` that the user has registered, and its key.
    pub(super) fn registered(&self, bytes: &[u8]) -> Option<(Range<usize>, u32)> {
        let (Range { start, end }, buffers) = (addresses(bytes), self.buffers.read());
        let (&last, (first, region)) = buffers.range(start + 1..).next()?;
        (*first < end)
            .then(|| (first.saturating_sub(start)..last.min(end) - start, region.local_key))
    }

    fn registered_bytes(&self) -> usize {
        self.buffers.read().iter().map(|(end, (start, _))| end - start).sum()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let adapters = std::mem::take(&mut self.adapters);
        if !self.epoch.is_current() {
            return std::mem::forget(adapters);
        }
        for adapter in adapters {
            // Unpinning takes long, and is not to keep the links from the lock.
            let buffer = adapter.buffers.write().remove(&self.end);
            drop(buffer);
        }
    }
}

/// How many bytes this process may lock, unless there is no limit.
pub fn lock_limit() -> Option<u64> {
    getrlimit(Resource::RLIMIT_MEMLOCK)
        .ok()
        .map(|(soft, _)| soft)
        .filter(|&soft| soft != RLIM_INFINITY)
}

/// Whether this process has `CAP_IPC_LOCK`.
fn may_exceed_lock_limit() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> 14 & 1 == 1)
}

fn addresses(bytes: &[u8]) -> Range<usize> {
    bytes.as_ptr() as usize..bytes.as_ptr() as usize + bytes.len()
}

/// Why a device would not give what takes `need` bytes of locked memory in all.
fn refusal(device: &str, error: &io::Error, need: u64) -> (Lack, String) {
    match (error.raw_os_error(), lock_limit()) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => {
            let (limit, need) = (limit >> 10, need.div_ceil(1 << 10));
            let text = format!(
                "`ulimit -l` allows {limit} KiB of locked memory, and about {need} KiB are needed"
            );
            (Lack::LockedMemory, text)
        }
        _ => (Lack::Port, format!("{device} refused: {error}")),
    }
}

impl fmt::Display for Lack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Device => "there is no RDMA device",
            Self::Library => "libibverbs cannot be loaded",
            Self::Driver => {
                "libibverbs finds no device: it lacks their provider, or /dev/infiniband"
            }
            Self::Port => "no RDMA port can be used",
            Self::LockedMemory => "`ulimit -l` is too low",
            Self::Allowed => "RINGWAY_TRANSPORT leaves verbs out",
            Self::LoopbackJob => "the job stays on loopback",
        })
    }
}

impl fmt::Debug for Adapters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Adapters").finish_non_exhaustive()
    }
}

#[test]
fn sixteen_links_fit_in_the_usual_limit() {
    assert!(FRUGAL.locked(16, 8) <= 8 << 20);
}
