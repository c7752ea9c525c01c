//! One rank's RDMA adapters, and the memory that it locks for them.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::libc;
use parking_lot::Mutex;
use ringway_base::os::{self, fork::Epoch};

use super::adapter::{Adapter, addresses};
use super::budget::{Claim, Pool, Share, Sizes, Tally, binding_lock_limit, lock_limit};
use super::device::Device;
use super::filter::Filter;
use super::library::Library;
use super::port::Port;
use super::route::End;
use super::shared_queue::QUEUE_BYTES;
use super::stream::{Address, Stream};
use super::survey::{Unavailable, state, survey_with};
use super::verdicts::Verdicts;
use crate::interface::Policy;
use crate::sys::page_bytes;

/// The most verbs connections that a rank may have. Each has buffers of its own.
const MAX_LINKS: usize = 256;
/// How long the ports' tables of GIDs and partition keys are cached.
const PORTS_TTL: Duration = Duration::from_secs(5);

/// The kind of reason for which a stream cannot be made, and its full text.
pub(super) type Refusal = (Unavailable, String);

/// The adapters that a rank may use. They stay open.
pub struct Adapters {
    pub(super) filter: Filter,
    interfaces: Policy,
    /// The cores of the thread that started the rank.
    cores: Vec<u16>,
    ports: Mutex<(Instant, Vec<Port>)>,
    adapters: Mutex<BTreeMap<String, Arc<Adapter>>>,
    pub(super) verdicts: Mutex<Verdicts>,
    pool: Pool,
    links: Tally,
    /// The memory that the streams lock.
    locked: Tally,
}

/// While this exists, the adapters send from the buffer and receive into it directly, without a copy.
pub struct Registration {
    adapters: Vec<Arc<Adapter>>,
    end: usize,
    epoch: Epoch,
}

impl Adapters {
    /// Finds the ports, and checks that a stream can be created on one. An error has the reason's kind and its full
    /// text.
    pub fn open(filter: &Filter, interfaces: &Policy) -> Result<Self, (Unavailable, String)> {
        let (adapters, verdicts, links, locked) = Default::default();
        let adapters = Self {
            filter: filter.clone(),
            interfaces: interfaces.clone(),
            cores: os::cores(),
            ports: Mutex::new((Instant::now(), Vec::new())),
            adapters,
            verdicts,
            pool: Pool::new(binding_lock_limit()),
            links,
            locked,
        };
        let mut reasons = Vec::new();
        for port in &adapters.survey()? {
            let try_stream = || {
                let partition = port.partitions.first().copied().unwrap_or_default();
                adapters.stream(&End::new(port, &port.gids[0], partition), Sizes::SMALL)
            };
            match port.unused.clone().ok_or_else(try_stream) {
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
        let ports = self.ports.lock();
        ports.1.iter().filter(|port| port.unused.is_none()).map(|port| port.mbps).max().unwrap_or(0)
    }

    /// Sets memory aside for a new link, as one of `links` that divide it. With 0, the link gets only the least.
    pub fn share(&self, links: usize) -> Share {
        self.pool.share(links)
    }

    /// Registers a buffer with every adapter that links may use. Only the pages that lie wholly within the buffer
    /// are registered, so that a forked child keeps the data around it. Returns `None` if there is no such page, or
    /// no port is up. It fails if too little locked memory would remain for `links` links.
    ///
    /// # Safety
    ///
    /// The buffer is writable, and stays allocated until the registration is dropped. An adapter would go on using
    /// the old pages.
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
        let ports = self.ports().into_iter().filter(|port| port.unused.is_none());
        let mut devices: Vec<_> = ports.map(|port| port.device).collect();
        devices.dedup();
        // Links are opened on demand and matter more than a registration, so leave room for them.
        // A link that is being set up may have no streams yet.
        let made = self.links.get().min(self.locked.get() / Sizes::SMALL.locked());
        let later_links = links.saturating_sub(made) * Sizes::SMALL.locked();
        // A link that takes a rail back has two connections for a moment.
        let repair = self.locked.get() / made.max(1);
        let need = self.need(later_links + repair + pages.len() * devices.len());
        if binding_lock_limit().is_some_and(|limit| need > limit) {
            return Err(refusal("", &io::Error::from_raw_os_error(libc::ENOMEM), need).1);
        }
        for name in &devices {
            let explain = |error| refusal(name, &error, need).1;
            let adapter = self.adapter(name).map_err(explain)?;
            // SAFETY: a peer learns the remote key only with a target, whose link vouches for the peer's writes.
            let region = unsafe { adapter.device.register(pages.clone()) }.map_err(explain)?;
            adapter.buffers.write().insert(pages.end, (pages.start, region));
            registration.adapters.push(adapter);
        }
        Ok((!devices.is_empty()).then_some(registration))
    }

    /// The ports as they are now, used or not. It may block.
    pub(super) fn ports(&self) -> Vec<Port> {
        let (surveyed_at, ports) = self.ports.lock().clone();
        let has_changed = |port: &Port| {
            let now =
                |adapter: Arc<Adapter>| adapter.device.port(port.number).map(|it| state(&it).0);
            self.adapter(&port.device).is_ok_and(|adapter| now(adapter) != Some(&port.state))
        };
        if surveyed_at.elapsed() <= PORTS_TTL && !ports.iter().any(has_changed) {
            return ports;
        }
        // Other links need not do the same meanwhile.
        self.ports.lock().0 = Instant::now();
        self.survey().unwrap_or_default()
    }

    /// Counts a further connection, unless the rank has too many.
    pub(super) fn admit_link(&self) -> Result<Claim, String> {
        match self.links.get() < MAX_LINKS {
            true => Ok(self.links.claim(1)),
            false => Err(format!("a rank has at most {MAX_LINKS} verbs links")),
        }
    }

    /// Creates a stream that is not connected yet. It may block.
    pub(super) fn stream(&self, end: &End, sizes: Sizes) -> Result<(Stream, Address), Refusal> {
        let claim = self.locked.claim(sizes.locked());
        let made =
            self.adapter(&end.device).and_then(|adapter| Stream::new(adapter, end, sizes, claim));
        match made.map_err(|error| refusal(&end.device, &error, self.need(sizes.locked()))) {
            Err((Unavailable::LockedMemory, _)) if sizes.ring > Sizes::SMALL.ring => {
                self.stream(end, Sizes::SMALL)
            }
            made => made,
        }
    }

    /// Asks the devices for their ports. It holds no lock while it does, and opens only the devices that are new.
    fn survey(&self) -> Result<Vec<Port>, Refusal> {
        let open = |library: &'static Library, name: &str| {
            // A context does not outlast a restart of its driver.
            let known = self.adapter(name).ok().filter(|known| known.device.port(1).is_some());
            if let Some(known) = known {
                return Ok(Arc::clone(&known.device));
            }
            let device = Device::open(library, name)?;
            self.adapters.lock().insert(name.into(), Arc::new(Adapter::new(Arc::clone(&device))));
            Ok(device)
        };
        let ports = survey_with(&self.filter, &self.interfaces, &self.cores, |library, name| {
            self.filter.admits(name).then(|| open(library, name))
        })?;
        *self.ports.lock() = (Instant::now(), ports.clone());
        Ok(ports)
    }

    /// An estimate of the locked memory that the rank needs for what it has, a further queue, and `more` bytes.
    fn need(&self, more: usize) -> u64 {
        let shared: usize = self.adapters.lock().values().map(|one| one.locked_bytes()).sum();
        (self.locked.get() + shared + QUEUE_BYTES + more) as u64
    }

    fn adapter(&self, name: &str) -> io::Result<Arc<Adapter>> {
        self.adapters.lock().get(name).cloned().ok_or(io::ErrorKind::NotFound.into())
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

/// Explains an adapter's `error`, given that the rank needs `need` bytes of locked memory in all.
fn refusal(device: &str, error: &io::Error, need: u64) -> Refusal {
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
