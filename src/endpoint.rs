//! An endpoint, and the groups that it forms or joins.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ringway_base::{Fault, FaultKind, Log, MAX_WORLD, clock, codec, digest};
use ringway_bootstrap::newcomers::{self, Addressee, Contact, Invitation, Request};
use ringway_bootstrap::{FOREVER, Fallbacks, Interrupt, Launch, RendezvousAddress};

use crate::config::warn_of_unknown;
use crate::node::{Listening, Node, Origin, SharedPort, StartUp, Token};
use crate::settings::{self, Settings};
use crate::{Config, Error, Group, Grown, Handle, Result};

/// How long each step of an admission may take. All who take part are known to be there, so they come at once.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(5);

/// A process's port, at which it can be a member of any number of groups. It needs no launcher and no rendezvous.
///
/// Processes that hold each other's [handles](Self::handle) form a [group](Self::group) of their own. A process can
/// also [join](Self::join) a group that runs.
///
/// A clone is the same endpoint. The port closes once the endpoint and all its groups have been dropped.
///
/// ```
/// use ringway::{Endpoint, Op};
///
/// let endpoints = [Endpoint::open()?, Endpoint::open()?]; // usually in two processes
/// let handles = &endpoints.each_ref().map(Endpoint::handle);
/// std::thread::scope(|scope| {
///     for endpoint in endpoints {
///         scope.spawn(move || {
///             let group = endpoint.group(1, handles).unwrap();
///             let mut count = [1];
///             group.all_reduce(&mut count, Op::Sum).unwrap();
///             assert_eq!(count, [2]);
///         });
///     }
/// });
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone)]
pub struct Endpoint {
    port: SharedPort,
    handle: ringway_bootstrap::Handle,
    settings: Arc<Settings>,
    token: Arc<Token>,
}

impl Endpoint {
    /// Listens at a free port, on all the interfaces that the settings allow. [`Config::open`] takes settings from
    /// the program too.
    ///
    /// # Errors
    ///
    /// As [`Config::open`].
    pub fn open() -> Result<Self> {
        Group::builder().open()
    }

    /// What other processes need to connect to this one.
    pub fn handle(&self) -> Handle {
        Handle::new(self.handle.clone())
    }

    /// The same endpoint, on which [`group`](Self::group) and [`join`](Self::join) wait for up to `limit` instead of
    /// `RINGWAY_INIT_TIMEOUT`.
    ///
    /// ```
    /// let endpoint = ringway::Endpoint::open()?;
    /// let alone = endpoint.with_init_timeout(std::time::Duration::from_secs(5)).group(0, &[endpoint.handle()])?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    #[must_use]
    pub fn with_init_timeout(&self, limit: impl Into<Option<Duration>>) -> Self {
        let init_timeout = limit.into().map(|limit| limit.min(FOREVER));
        Self {
            settings: Arc::new(Settings { init_timeout, ..Settings::clone(&self.settings) }),
            ..self.clone()
        }
    }

    /// Forms the group of `members`, in which each has its position as its rank. All of them call this with the same
    /// epoch and list, and it returns once all have.
    ///
    /// The epoch is any number that these members have not used together before. The group is a job of its own: it
    /// numbers its ranks afresh in errors, and no data of another group can enter it. It does not affect the
    /// endpoint's other groups, so drop those that it replaces.
    ///
    /// # Errors
    ///
    /// If the list lacks this endpoint or repeats one, if a member has not come within `RINGWAY_INIT_TIMEOUT`, or as
    /// [`Config::build`]. The endpoint can still be used.
    pub fn group(&self, epoch: u64, members: &[Handle]) -> Result<Group> {
        let form = || {
            self.port.check_process()?;
            let identities = Vec::from_iter(members.iter().map(|one| one.inner.identity()));
            let id = digest(&codec::encode(&(epoch, identities, self.handle.serial)));
            if self.port.has_formed(id) {
                let text = format!(
                    "these members have formed a group in epoch {epoch} before; take a new epoch"
                );
                return Err(Fault::new(FaultKind::Argument, text));
            }
            let members = members.iter().map(|member| member.inner.clone()).collect();
            let group = self.form(epoch, members, Arc::clone(&self.settings), None)?;
            self.port.note_formed(id);
            Ok(group)
        };
        form().map_err(|fault| Error::new("forming a group", fault))
    }

    /// Asks to join a group that runs, and returns once its members have [admitted](Group::admit) this process.
    ///
    /// `members` lists some of them, with commas between, and any one that is alive will do. Give each by its
    /// [`Handle`], or as the `HOST:PORT` of its port if this endpoint has the job's `RINGWAY_TOKEN`.
    ///
    /// `rank` is the number of the lost rank that this process replaces. With `None` it takes the lowest number that is
    /// free.
    ///
    /// # Errors
    ///
    /// If no listed process is in a group, if a member holds `rank`, or if this process has not been admitted within
    /// `RINGWAY_INIT_TIMEOUT`. If an attempt fails because another process is lost, this one waits for the next.
    ///
    /// ```
    /// let alone = ringway::Group::local(1)?.remove(0);
    /// let member = alone.endpoint()?.handle();
    /// let newcomer = std::thread::spawn(move || ringway::Endpoint::open()?.join(member, None));
    /// while alone.waiting()? == 0 {}
    /// assert_eq!(alone.admit()?.newcomers, [1]);
    /// assert_eq!(newcomer.join().unwrap()?.group.size(), 2);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn join(&self, members: impl AsRef<str>, rank: Option<usize>) -> Result<Grown> {
        let contacts = Contact::parse_list(members.as_ref(), &self.token.key);
        let grown = contacts.and_then(|contacts| self.ask(&contacts, rank, false));
        grown
            .map(|grown| grown.expect("it waits for a job that is still starting"))
            .map_err(|fault| Error::new("joining a group", fault))
    }

    /// Joins the job that `RINGWAY_JOIN` leads to, as the launcher's rank if it gives one. Returns `None` if that job is
    /// still waiting for this rank at its rendezvous.
    pub(crate) fn rejoin(config: &Config, members: &str) -> Result<Option<Group>, Fault> {
        let variables = config.variables();
        let contacts = Contact::parse_list(members, &settings::key(config, &variables)?);
        let contacts = contacts.map_err(|fault| match fault.kind {
            FaultKind::Argument => {
                Fault::new(FaultKind::Config, format!("in RINGWAY_JOIN, {fault}"))
            }
            _ => fault,
        })?;
        let rank = ringway_bootstrap::launchers_rank(&variables)?;
        let endpoint = Self::listen(config, Some(&contacts))?;
        let grown = endpoint.ask(&contacts, rank.map(|rank| rank as usize), rank.is_some())?;
        Ok(grown.map(|grown| grown.group))
    }

    /// A process that its launcher has started again has `contacts` in its job.
    pub(crate) fn listen(config: &Config, contacts: Option<&[Contact]>) -> Result<Self, Fault> {
        let loopback_only =
            contacts.is_some_and(|contacts| contacts.iter().all(Contact::is_loopback));
        let variables = &config.variables();
        let settings = Arc::new(Settings::read(config, variables)?);
        let (token, log) = (settings::key(config, variables)?, Log::without_rank(&settings.log));
        warn_of_unknown(variables, &log);
        let port = config.shared_port.as_ref().map_or_else(SharedPort::new, Self::port)?;
        let token = port.token(token);
        // A launcher keeps a port for the process's rank, and not for any other endpoint.
        let preferred = settings.own_port.filter(|_| contacts.is_some());
        let opened = port.open(
            &settings,
            Listening { loopback_only, preferred, ..Listening::default() },
            &log,
        );
        log.flush();
        let handle = port.new_handle(&opened?);
        Ok(Self::at(port, handle, settings, token))
    }

    pub(crate) fn at(
        port: SharedPort,
        handle: ringway_bootstrap::Handle,
        settings: Arc<Settings>,
        token: Arc<Token>,
    ) -> Self {
        Self { port, handle, settings, token }
    }

    /// Which newcomers at the port are this endpoint's.
    pub(crate) fn addressee(&self) -> Addressee<'_> {
        Addressee { handle: &self.handle, token: &self.token.key }
    }

    pub(crate) fn port(&self) -> Result<SharedPort, Fault> {
        self.port.check_process().map(|()| self.port.clone())
    }

    /// The same endpoint, whose groups have this timeout.
    pub(crate) fn with_call_timeout(&self, timeout: Option<Duration>) -> Self {
        Self {
            settings: Arc::new(Settings { timeout, ..Settings::clone(&self.settings) }),
            ..self.clone()
        }
    }

    /// Forms the group that its members may then agree to go on with.
    pub(crate) fn form_invited(
        &self,
        invitation: &Invitation,
        interrupt: Interrupt<'_>,
    ) -> Result<Group, Fault> {
        let members = invitation.members.iter().map(|member| member.handle.clone()).collect();
        let settings = Settings {
            init_timeout: Some(ADMISSION_TIMEOUT),
            awaits_network: false,
            ..Settings::clone(&self.settings)
        };
        self.form(invitation.epoch, members, Arc::new(settings), Some(interrupt))
    }

    fn form(
        &self,
        epoch: u64,
        members: Arc<[ringway_bootstrap::Handle]>,
        settings: Arc<Settings>,
        interrupt: Option<Interrupt<'_>>,
    ) -> Result<Group, Fault> {
        let launch = &Launch {
            placement: Default::default(),
            rank: self.position_in(&members).map_err(|why| Fault::new(FaultKind::Argument, why))?,
            size: members.len() as u32,
            rendezvous: Some(RendezvousAddress::Handles { epoch, members }),
            job_label: String::new(),
            scheduler_ids: Vec::new(),
            one_host: false,
            fallbacks: Fallbacks::default(),
        };
        let origin = Origin::Endpoint(self.port.clone(), Arc::clone(&self.token));
        // A port on loopback stays there, as its handle says.
        let start = StartUp { launch, settings: Ok(settings), origin, is_local: true, interrupt };
        let log = start.log();
        let mut node = Node::start(start, log)?;
        node.access.adopt(&self.handle, &self.settings);
        Group::world(node)
    }

    /// This endpoint's position in a list of members, or what is wrong with the list.
    fn position_in(&self, members: &[ringway_bootstrap::Handle]) -> Result<u32, String> {
        if members.len() > MAX_WORLD as usize {
            return Err(format!("a group has at most {MAX_WORLD} ranks, not {}", members.len()));
        }
        let mut ranks = HashMap::new();
        for (rank, member) in (0..).zip(members) {
            if let Some(first) = ranks.insert(member.identity(), rank) {
                return Err(format!("ranks {first} and {rank} have the same handle"));
            }
        }
        let own = ranks.get(&self.handle.identity()).copied();
        own.ok_or_else(|| "this endpoint's handle is not in the list; only members call it".into())
    }

    /// If it `may_start` with them, this returns `None` when the contacts are still at their rendezvous.
    fn ask(
        &self,
        contacts: &[Contact],
        rank: Option<usize>,
        may_start: bool,
    ) -> Result<Option<Grown>, Fault> {
        self.port.check_process()?;
        if let Some(rank) = rank.filter(|&rank| rank >= MAX_WORLD as usize) {
            let text = format!("rank {rank} is outside the largest group, of {MAX_WORLD}");
            return Err(Fault::new(FaultKind::Argument, text));
        }
        let request = Request { handle: self.handle.clone(), number: rank.map(|rank| rank as u32) };
        let (began, log) = (clock::now(), Log::without_rank(&self.settings.log));
        loop {
            let time = (clock::since(began), self.settings.init_timeout);
            let asked = newcomers::ask(
                contacts,
                request.clone(),
                may_start,
                time,
                self.port.reactor(),
                &log,
            )?;
            let Some(invited) = asked else { return Ok(None) };
            let me = invited.invitation.members.iter().position(|one| one.handle == self.handle);
            let formed = self.form_invited(&invited.invitation, &|| invited.check());
            let fault = match formed.and_then(|group| group.confirm(&invited.invitation)) {
                Ok(grown) => return Ok(Some(grown)),
                Err(fault) => fault,
            };
            let blames_another = fault.rank.is_some_and(|rank| Some(rank as usize) != me);
            match fault.kind {
                FaultKind::Aborted
                | FaultKind::Excluded
                | FaultKind::RankLost
                | FaultKind::RankLeft => {}
                _ if blames_another && fault.kind != FaultKind::Mismatch => {}
                _ => return Err(fault),
            }
            log.warn(format_args!("an attempt to join has failed, and another follows: {fault}"));
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({})", self.handle.location)
    }
}
