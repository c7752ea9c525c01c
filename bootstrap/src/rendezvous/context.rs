//! What the coordinator and a participant both know before they open the store.

use std::path::Path;
use std::time::Duration;

use crate::handle::Handle;
use ringway_base::{Fault, FaultKind, Log, codec, os};
use ringway_control::claim::{Claim, JobName, Process};
use ringway_control::key::Key;
use ringway_control::reactor::Reactor;
use ringway_control::router::Router;

use super::message::{AttemptId, Identity, hex};
use crate::address::RendezvousAddress;
use crate::deadline::FOREVER;
use crate::home::AddressFile;
use crate::launch::{Fallbacks, Home, Launch, Placement};
use crate::limits::MAX_AGREED_BYTES;
use crate::location::Location;
use crate::pmi;
use crate::store::tcp::{Credentials, Nonce};

const INTERRUPT_INTERVAL: Duration = Duration::from_millis(10);

/// One rank's settings for a rendezvous.
pub struct RendezvousOptions<'a> {
    /// Its rank, in a job of two or more ranks.
    pub launch: &'a Launch,
    /// `RINGWAY_TOKEN`.
    pub token: &'a Key,
    /// The user's home folder, where rank 0 leaves the key for `ringway status`.
    pub home: Option<&'a Path>,
    /// How long each exchange waits for the other ranks: `RINGWAY_INIT_TIMEOUT`.
    pub timeout: Option<Duration>,
    /// Names and values of the settings that must be equal on all ranks. Errors show the values.
    pub agreed: Vec<(String, String)>,
    /// Where its connections run.
    pub reactor: &'a Reactor,
    /// Where it says who it is waiting for.
    pub log: &'a Log,
    /// Its own port. Without one it is no parent in the start-up tree, and cannot meet others by their handles.
    pub port: Option<OwnPort<'a>>,
    /// What ends its waits early, among ranks that meet by their handles.
    pub interrupt: Option<Interrupt<'a>>,
}

/// The port at which a rank takes its children in the start-up tree.
#[derive(Clone)]
pub struct OwnPort<'a> {
    /// The port's routes.
    pub router: &'a Router,
    /// Its addresses.
    pub location: Location,
}

/// Fails once start-up should be given up. It is called often, and must not block.
pub type Interrupt<'a> = &'a (dyn Fn() -> Result<(), Fault> + Sync);

/// This rank's identity and its checked options.
#[derive(Clone)]
pub struct Context<'a> {
    pub me: Identity,
    pub nonce: Nonce,
    pub size: u32,
    pub agreed: Vec<(String, String)>,
    pub rendezvous: &'a RendezvousAddress,
    pub fallbacks: &'a Fallbacks,
    pub placement: &'a Placement,
    /// Where rank 0 also gives its addresses.
    pub address_file: Option<AddressFile>,
    /// Whether the launcher says that all ranks are on this host.
    pub one_host: bool,
    pub credentials: Credentials,
    /// What all of the job's keys begin with. It keeps jobs with different tokens or labels apart in one store.
    pub prefix: String,
    pub timeout: Duration,
    /// Whether the rendezvous continues without the ranks that are missing.
    pub allow_missing: bool,
    /// Whether a launcher or the user has given the job a name.
    pub has_label: bool,
    pub token: &'a Key,
    pub home: Option<&'a Path>,
    pub port: Option<OwnPort<'a>>,
    pub interrupt: Option<Interrupt<'a>>,
    pub reactor: &'a Reactor,
    pub log: &'a Log,
}

impl<'a> Context<'a> {
    pub fn new(options: RendezvousOptions<'a>) -> Result<Self, Fault> {
        let RendezvousOptions {
            launch,
            token,
            home,
            timeout,
            agreed,
            reactor,
            log,
            port,
            interrupt,
        } = options;
        let Some(rendezvous) = launch.rendezvous.as_ref().filter(|_| launch.rank < launch.size)
        else {
            let text = "a rendezvous needs an address, and a rank inside the world";
            return Err(Fault::new(FaultKind::Argument, text));
        };
        if codec::encode(&agreed).len() > MAX_AGREED_BYTES {
            let text =
                format!("the settings that ranks must share exceed {MAX_AGREED_BYTES} bytes");
            return Err(Fault::new(FaultKind::Config, text));
        }
        let timeout = timeout.unwrap_or(FOREVER);
        let (rendezvous, key) = match rendezvous {
            &RendezvousAddress::Pmi { descriptor } => {
                let location = pmi::locate(descriptor, launch, timeout, log)?;
                (&location.rendezvous, token.derive(&[b"pmi", &location.secret]))
            }
            RendezvousAddress::Handles { epoch, members } => {
                (rendezvous, Handle::key_of(*epoch, members))
            }
            _ => (rendezvous, token.clone()),
        };
        let (nonce, digest) =
            (os::random_or_fault()?, key.digest(&[b"store", launch.job_label.as_bytes()]));
        let (me, job) =
            (Identity::here(launch.rank), JobName::new(&launch.job_label, &launch.scheduler_ids));
        let claim = Claim {
            job,
            rank: launch.rank,
            size: launch.size,
            process: Process::here(),
            nonce,
            ticket: None,
        };
        let address_file = launch.fallbacks.home.as_ref().map(|Home { folder, job }| {
            let name = key.digest(&[b"home", &digest, format!("{job} {rendezvous}").as_bytes()]);
            AddressFile::new(folder, &hex(&name[..16]))
        });
        Ok(Self {
            me,
            nonce,
            size: launch.size,
            agreed,
            rendezvous,
            fallbacks: &launch.fallbacks,
            placement: &launch.placement,
            address_file,
            one_host: launch.one_host,
            credentials: Credentials { key, claim },
            prefix: format!("ringway/{}", hex(&digest[..12])),
            timeout,
            allow_missing: false,
            has_label: !launch.job_label.is_empty(),
            token,
            home,
            port,
            interrupt,
            reactor,
            log,
        })
    }

    /// The key that all who can read the store know, once they have seen the attempt `id` there.
    pub fn attempt_key(&self, id: AttemptId) -> Key {
        self.credentials.key.derive(&[b"attempt", &id])
    }

    pub fn check_interrupt(&self) -> Result<(), Fault> {
        self.interrupt.map_or(Ok(()), |interrupt| interrupt())
    }

    /// How much of `wait` this rank may block for at a time.
    pub fn slice(&self, wait: Duration) -> Duration {
        if self.interrupt.is_some() { wait.min(INTERRUPT_INTERVAL) } else { wait }
    }
}
