//! The builder of a group.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use ringway_base::{Fault, FaultKind, Log, MAX_WORLD, os};
use ringway_bootstrap::{Explicit, Launch, MemoryStore, RendezvousAddress, Store, Variables};
use ringway_collectives::schedule;
use ringway_control::encryption::Policy;
use ringway_transport::connection::Medium;

use crate::background;
use crate::node::{Node, Origin, StartUp};
use crate::settings::{self, Settings};
use crate::{Endpoint, Error, Group, Result};

/// How to join a job, from [`Group::builder`]. Whatever is not set here is read from the
/// environment when the group is built, and all values are checked then.
///
/// ```
/// use std::time::Duration;
///
/// use ringway::{Algorithm, Group};
///
/// let world = Group::builder()
///     .rank(0, 1)
///     .rendezvous("tcp://localhost:29500")
///     .algorithm(Algorithm::Ring)
///     .timeout(Duration::from_secs(600))
///     .dead_after(None)
///     .build()?;
/// assert_eq!(world.size(), 1);
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    ignore_env: bool,
    /// Variables that count as set, so that the doctor can try its advice.
    pub(crate) exported: Vec<(String, String)>,
    rank_and_size: Option<(usize, usize)>,
    pub(crate) rendezvous: Option<String>,
    store: Option<RendezvousAddress>,
    pub(crate) shared_port: Option<Endpoint>,
    pub(crate) interfaces: Option<String>,
    pub(crate) adapters: Option<String>,
    pub(crate) streams: Option<usize>,
    pub(crate) island: Option<String>,
    pub(crate) ports: Option<RangeInclusive<u16>>,
    pub(crate) advertise: Option<String>,
    pub(crate) algorithm: Option<Algorithm>,
    pub(crate) transports: Option<Vec<Transport>>,
    pub(crate) init_timeout: Option<Option<Duration>>,
    /// Whether start-up fails as soon as it has tried every kind of socket, and does not wait for the network.
    pub(crate) never_awaits_network: bool,
    pub(crate) timeout: Option<Option<Duration>>,
    pub(crate) dead_after: Option<Option<Duration>>,
    pub(crate) token: Option<Secret>,
    job: Option<String>,
    pub(crate) encryption: Option<Encryption>,
    pub(crate) log: Option<String>,
}

/// The schedule that collectives follow. A collective that does not have the chosen schedule picks another.
///
/// ```
/// let world = ringway::Group::builder().algorithm(ringway::Algorithm::Tree).build()?;
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// A cost model chooses for each call, from facts that all ranks share.
    #[default]
    Auto,
    /// A pipelined ring: the least volume, to neighbours only.
    Ring,
    /// A pipelined double binary tree.
    Tree,
    /// Recursive doubling: the fewest rounds.
    Doubling,
    /// Reduce-scatter and all-gather: a ring's volume in 2·⌈log₂ n⌉ rounds.
    Circulant,
    /// One wide tree: the fewest messages, for ranks that outnumber their cores.
    Star,
    /// Each block straight to its rank, for gather, scatter and all-to-all.
    Direct,
    /// Within hosts, within islands and across them in turn: the least volume on every uplink.
    Nested,
    /// Through one rank of each host and island: the fewest hops across the network.
    Leaders,
    /// As `Nested`, but up to 32 values meet in each reduction: the fewest roundings.
    Radix,
}

/// A kind of link.
///
/// ```
/// let world = ringway::Group::builder().transports([ringway::Transport::Tcp]).build()?;
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// TCP, over any interface.
    Tcp,
    /// InfiniBand or RoCE.
    Verbs,
    /// Shared memory, between ranks of one host.
    Shm,
}

/// Which links encrypt their data, with TLS 1.3. Ranks that share memory never do, and all else that ranks tell each
/// other is always encrypted.
///
/// ```
/// let world = ringway::Group::builder().encrypt(ringway::Encryption::Always).build()?;
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Encryption {
    /// TCP links whose path is routed, and has a public address at either end.
    #[default]
    Auto,
    /// All TCP links. Verbs are not used.
    Always,
    /// None.
    Never,
}

/// A token, which is kept out of `Debug` output.
#[derive(Clone)]
pub(crate) struct Secret(pub(crate) String);

impl Config {
    /// This process's rank and the size of the job, instead of the launcher's.
    pub fn rank(self, rank: usize, size: usize) -> Self {
        Self { rank_and_size: Some((rank, size)), ..self }
    }

    /// The rendezvous, as `RINGWAY_RENDEZVOUS` gives it: `tcp://HOST:PORT`, on which rank 0 listens, or
    /// `file://DIR`, a folder that all ranks share.
    pub fn rendezvous(self, address: impl Into<String>) -> Self {
        Self { rendezvous: Some(address.into()), store: None, ..self }
    }

    /// Uses the program's own store for the rendezvous, instead of an address.
    pub fn store(self, store: Arc<dyn Store>) -> Self {
        Self { store: Some(RendezvousAddress::Store(store)), rendezvous: None, ..self }
    }

    /// The interfaces that may carry data, as `RINGWAY_IFNAME`: a list of names, globs, addresses or
    /// CIDRs, by preference, in which `^` excludes. At least one item must give this host a usable
    /// address. The default is all interfaces, the fastest first.
    ///
    /// ```
    /// let world = ringway::Group::builder().interfaces("ib*,10.13.0.0/16,^ib1").build()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn interfaces(self, list: impl Into<String>) -> Self {
        Self { interfaces: Some(list.into()), ..self }
    }

    /// The RDMA ports that may carry data, as `RINGWAY_HCA`: a list of `DEVICE[:PORT[:GID_INDEX]]`, by
    /// preference, in which a device may be a glob and `^` excludes. The default is all active ports.
    ///
    /// ```
    /// let world = ringway::Group::builder().adapters("mlx5_*,^mlx5_2:1").build()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn adapters(self, list: impl Into<String>) -> Self {
        Self { adapters: Some(list.into()), ..self }
    }

    /// How many TCP connections a link has on each pair of interfaces, as `RINGWAY_STREAMS`. More than the
    /// default of 1 helps on a network that caps each flow. If the two ranks of a link differ, the larger
    /// number counts.
    ///
    /// ```
    /// let world = ringway::Group::builder().streams(4).build()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn streams(self, count: usize) -> Self {
        Self { streams: Some(count), ..self }
    }

    /// A label that the hosts behind one uplink share, as `RINGWAY_ISLAND`. Collectives then cross that uplink
    /// as little as they can. The default is the host's switch in Slurm's topology. Without labels, start-up measures
    /// the network to find the islands.
    ///
    /// ```
    /// let world = ringway::Group::builder().island("rack-7").build()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn island(self, label: impl Into<String>) -> Self {
        Self { island: Some(label.into()), ..self }
    }

    /// The range that this rank's one listening port is taken from, as `RINGWAY_PORTS`. It needs a
    /// port for each rank of a host. The default is any port.
    ///
    /// ```
    /// let world = ringway::Group::builder().ports(40000..=40100).build()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn ports(self, range: RangeInclusive<u16>) -> Self {
        Self { ports: Some(range), ..self }
    }

    /// Addresses that are forwarded to this rank's port, as `RINGWAY_ADVERTISE`: a list of up to
    /// eight numeric `ADDRESS[:PORT]`s. The default port is the rank's own.
    ///
    /// ```
    /// let config = ringway::Group::builder().ports(40000..=40000);
    /// let world = config.advertise("192.0.2.7:31000").build()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn advertise(self, addresses: impl Into<String>) -> Self {
        Self { advertise: Some(addresses.into()), ..self }
    }

    /// As `RINGWAY_ALGO`. It must be the same on all ranks.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm: Some(algorithm), ..self }
    }

    /// The kinds of link that may be used, as `RINGWAY_TRANSPORT`. The default is all.
    pub fn transports(self, kinds: impl IntoIterator<Item = Transport>) -> Self {
        Self { transports: Some(kinds.into_iter().collect()), ..self }
    }

    /// How long to wait for all ranks to arrive, as `RINGWAY_INIT_TIMEOUT`. The default is 5
    /// minutes, and `None` waits for ever.
    pub fn init_timeout(self, limit: impl Into<Option<Duration>>) -> Self {
        Self { init_timeout: Some(limit.into()), ..self }
    }

    /// How long a call may take while its peers are alive, as `RINGWAY_TIMEOUT`. The default is 30
    /// minutes, and `None` waits for ever.
    pub fn timeout(self, limit: impl Into<Option<Duration>>) -> Self {
        Self { timeout: Some(limit.into()), ..self }
    }

    /// How long a rank may be silent before it counts as dead, as `RINGWAY_DEAD_AFTER`. It is also the longest
    /// outage of the network that calls survive. The default is 30 seconds; `None` suits debuggers and profilers.
    pub fn dead_after(self, limit: impl Into<Option<Duration>>) -> Self {
        Self { dead_after: Some(limit.into()), ..self }
    }

    /// Which links encrypt their data, as `RINGWAY_ENCRYPT`. It must be the same on all ranks.
    pub fn encrypt(self, encryption: Encryption) -> Self {
        Self { encryption: Some(encryption), ..self }
    }

    /// The job's name, as `RINGWAY_JOB`. It takes the place of the ids that a launcher or a scheduler gives, so one job
    /// can span several allocations. Ranks with different names never meet.
    pub fn job(self, name: impl Into<String>) -> Self {
        Self { job: Some(name.into()), ..self }
    }

    /// A secret that a process must know to start with the job, or to join it by address, as `RINGWAY_TOKEN`.
    pub fn token(self, secret: impl Into<String>) -> Self {
        Self { token: Some(Secret(secret.into())), ..self }
    }

    /// Which events reach stderr if the program has no `tracing` subscriber, as `RINGWAY_LOG`. The
    /// default is `warn`.
    pub fn log(self, filter: impl Into<String>) -> Self {
        Self { log: Some(filter.into()), ..self }
    }

    /// Listens at the port of `endpoint`, instead of at a new one. The settings for that port stay those of `endpoint`:
    /// its interfaces, addresses, adapters, transports and island. If it listens on loopback alone and more is needed,
    /// it then listens on its interfaces too. The handles of one port have the same secret.
    ///
    /// ```
    /// let endpoint = ringway::Endpoint::open()?;
    /// let patient = ringway::Group::builder().share_port(&endpoint).init_timeout(None).open()?;
    /// assert_ne!(patient.handle(), endpoint.handle());
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn share_port(self, endpoint: &Endpoint) -> Self {
        Self { shared_port: Some(endpoint.clone()), ..self }
    }

    /// Reads no environment variable, not even the launcher's.
    pub fn ignore_env(self) -> Self {
        Self { ignore_env: true, ..self }
    }

    /// Joins the job, and returns once every rank has.
    ///
    /// If `RINGWAY_JOIN` is set, and the program has given no rank or rendezvous, this process is a newcomer. It then
    /// returns once the running job has [admitted](Group::admit) it, in the place of its launcher's rank. If that job is
    /// still waiting at its rendezvous, the process goes there as usual.
    ///
    /// # Errors
    ///
    /// If a setting is wrong on any rank, a rank does not arrive in time, or the ranks cannot reach
    /// each other.
    pub fn build(&self) -> Result<Group> {
        let variables = self.variables();
        let is_explicit =
            self.rank_and_size.is_some() || self.rendezvous.is_some() || self.store.is_some();
        let members = variables.text("RINGWAY_JOIN").map_err(start_up)?.filter(|_| !is_explicit);
        let joined = members
            .map(|members| Endpoint::rejoin(self, &members))
            .transpose()
            .map_err(start_up)?;
        joined.flatten().map_or_else(|| self.join(self.launch(), false), Ok)
    }

    /// As [`build`](Self::build), but it does not block. The future works on any executor.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the rank still joins its job, and then leaves it. So to wait in steps, keep polling the one
    /// future: a second call would claim the same rank again, and fail the job.
    ///
    /// ```
    /// async fn join() -> ringway::Result<ringway::Group> {
    ///     ringway::Group::builder().build_async().await
    /// }
    /// ```
    pub fn build_async(&self) -> impl Future<Output = Result<Group>> + Send + use<> {
        let config = self.clone();
        background::run("starting ringway", false, move || config.build())
    }

    /// Opens an [`Endpoint`], whose groups all have these settings. Any rank and rendezvous that were set are ignored.
    ///
    /// # Errors
    ///
    /// If a setting is wrong, or the host refuses a port or a thread.
    pub fn open(&self) -> Result<Endpoint> {
        Endpoint::listen(self, None).map_err(|fault| Error::new("opening an endpoint", fault))
    }

    /// Makes a whole job of `size` ranks within this process, over loopback, and returns them in
    /// order. Give each to a thread of its own. Any rank and rendezvous that were set are ignored.
    ///
    /// # Errors
    ///
    /// If a setting is wrong, or the process runs out of threads or descriptors.
    ///
    /// ```
    /// let ranks = ringway::Group::builder().timeout(None).build_local(3)?;
    /// assert_eq!(ranks[2].rank(), 2);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn build_local(&self, size: usize) -> Result<Vec<Group>> {
        if !(1..=MAX_WORLD as usize).contains(&size) {
            let text = format!("a job has 1 to {MAX_WORLD} ranks, not {size}");
            return Err(start_up(Fault::new(FaultKind::Config, text)));
        }
        os::reserve_descriptors(size as u64 * Node::descriptors(size as u32)).map_err(start_up)?;
        let rendezvous = Some(RendezvousAddress::Store(Arc::new(MemoryStore::default())));
        std::thread::scope(|scope| {
            let spawn = |rank| {
                let explicit = Explicit {
                    rank_and_size: Some((rank, size)),
                    rendezvous: rendezvous.clone(),
                    job: None,
                };
                std::thread::Builder::new()
                    .spawn_scoped(scope, move || self.join(self.detect(&explicit), true))
            };
            let threads = (0..size).map(spawn).collect::<std::io::Result<Vec<_>>>();
            let threads =
                threads.map_err(|error| start_up(os::refused("start a thread", &error)))?;
            let outcomes = threads.into_iter().map(|thread| thread.join());
            outcomes
                .map(|outcome| outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        })
    }

    /// What the launcher says of this process, and the variables that the process may read.
    pub(crate) fn launch(&self) -> Result<(Launch, Variables), Fault> {
        let rendezvous = settings::rendezvous(self)?.or_else(|| self.store.clone());
        let job =
            self.job.as_ref().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty());
        self.detect(&Explicit { rank_and_size: self.rank_and_size, rendezvous, job })
    }

    pub(crate) fn variables(&self) -> Variables {
        let variables =
            if self.ignore_env { Variables::from_pairs([]) } else { Variables::from_process() };
        variables.with(&self.exported)
    }

    fn detect(&self, explicit: &Explicit) -> Result<(Launch, Variables), Fault> {
        let variables = self.variables();
        Ok((ringway_bootstrap::detect(&variables, explicit)?, variables))
    }

    fn join(&self, launch: Result<(Launch, Variables), Fault>, is_local: bool) -> Result<Group> {
        let (launch, variables) = &launch.map_err(start_up)?;
        let settings = Settings::read(self, variables).map(Arc::new);
        let token = settings::key(self, variables).map_err(start_up)?;
        let port = self.shared_port.as_ref().map(Endpoint::port).transpose().map_err(start_up)?;
        let start = StartUp {
            launch,
            settings,
            origin: Origin::Launch(token, port),
            is_local,
            interrupt: None,
        };
        let log = start.log();
        warn_of_unknown(variables, &log);
        Node::start(start, log).and_then(Group::world).map_err(start_up)
    }
}

pub(crate) fn warn_of_unknown(variables: &Variables, log: &Log) {
    variables.unknown(&settings::VARIABLES).iter().for_each(|warning| log.warn(warning));
}

fn start_up(fault: Fault) -> Error {
    Error::new("starting ringway", fault)
}

impl Algorithm {
    pub(crate) fn forced(self) -> Option<schedule::Algorithm> {
        match self {
            Self::Auto => None,
            Self::Ring => Some(schedule::Algorithm::Ring),
            Self::Tree => Some(schedule::Algorithm::Tree),
            Self::Doubling => Some(schedule::Algorithm::Doubling),
            Self::Circulant => Some(schedule::Algorithm::Circulant),
            Self::Star => Some(schedule::Algorithm::Star),
            Self::Direct => Some(schedule::Algorithm::Direct),
            Self::Nested => Some(schedule::Algorithm::Nested),
            Self::Leaders => Some(schedule::Algorithm::Leaders),
            Self::Radix => Some(schedule::Algorithm::Radix),
        }
    }
}

impl Encryption {
    pub(crate) fn policy(self) -> Policy {
        match self {
            Self::Auto => Policy::Auto,
            Self::Always => Policy::Always,
            Self::Never => Policy::Never,
        }
    }
}

impl Transport {
    pub(crate) const ALL: [Self; 3] = [Self::Shm, Self::Verbs, Self::Tcp];

    pub(crate) fn of(medium: Medium) -> Self {
        match medium {
            Medium::Shm => Self::Shm,
            Medium::Verbs => Self::Verbs,
            Medium::Tcp => Self::Tcp,
        }
    }
}

/// Its name in `RINGWAY_TRANSPORT`.
impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tcp => "tcp",
            Self::Verbs => "verbs",
            Self::Shm => "shm",
        })
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
