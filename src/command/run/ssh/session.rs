//! The launcher's thread for one host. It keeps a connection to the agent there, and replaces one that breaks.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use ringway_base::text;

use super::channel::Channel;
use super::login::{AGENT_IS_GONE, Greeted, Image, Login, Step};
use super::message::{News, Order};
use crate::command::failure::Failure;
use crate::command::run::processes::start_thread;

/// How long the first login may go without progress, unless the job is more patient.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);
/// The most silence after which a connection is replaced, and the least time that a further login gets.
const SUSPECT_AFTER: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const TICK: Duration = Duration::from_millis(100);
/// How long an agent has to obey the order to exit.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

/// The launcher's end of the thread.
pub struct Session {
    pub channel: Channel<Order>,
    inbox: Sender<Change>,
}

/// What the thread tells the launcher. It must not block.
pub enum Update {
    /// The first login has got through.
    LoggedIn,
    News(News),
    /// The last update, with the reason why the host is lost.
    Closed(String),
}

enum Change {
    /// Of the login with this number.
    Step(u32, Step),
    Ended(u32),
    /// No further login is worth waiting for.
    Hurry,
    Close,
}

struct Thread<F> {
    destination: String,
    image: Arc<Image>,
    dead_after: Option<Duration>,
    channel: Channel<Order>,
    inbox: (Sender<Change>, Receiver<Change>),
    notify: Arc<F>,
    /// The number of the current login.
    number: u32,
    folder: Option<Vec<u8>>,
    is_last: bool,
}

impl Session {
    pub fn start(
        destination: String,
        image: Arc<Image>,
        dead_after: Option<Duration>,
        notify: impl Fn(Update) + Send + Sync + 'static,
    ) -> Result<Self, Failure> {
        let (channel, inbox) = (Channel::new(), mpsc::channel());
        channel.expect_patience(dead_after);
        let (session, notify) =
            (Self { channel: channel.clone(), inbox: inbox.0.clone() }, Arc::new(notify));
        let mut thread = Thread {
            destination,
            image,
            dead_after,
            channel,
            inbox,
            notify,
            number: 0,
            folder: None,
            is_last: false,
        };
        start_thread(move || {
            let why = thread.run().unwrap_or_else(|failure| failure.message);
            (thread.notify)(Update::Closed(why));
        })?;
        Ok(session)
    }

    /// Gives the host up as soon as it has no connection.
    pub fn hurry(&self) {
        let _ = self.inbox.send(Change::Hurry);
    }

    /// Has the agent exit. [`Update::Closed`] follows.
    pub fn close(&self) {
        self.channel.send(&Order::Exit);
        let _ = self.inbox.send(Change::Close);
    }
}

impl<F: Fn(Update) + Send + Sync + 'static> Thread<F> {
    /// Returns why it has ended.
    fn run(&mut self) -> Result<String, Failure> {
        let (start, mut reason) = (Instant::now(), None);
        let mut patience = self.dead_after.map_or(LOGIN_TIMEOUT, |limit| limit.max(LOGIN_TIMEOUT));
        loop {
            self.number += 1;
            let (number, inbox) = (self.number, self.inbox.0.clone());
            let report = move |step| drop(inbox.send(Change::Step(number, step)));
            let login = Login::start(
                &self.destination,
                Arc::clone(&self.image),
                self.folder.clone(),
                // A shared connection may be the one that is stuck, or the only one that needs no prompt.
                number % 2 == 0,
                report,
            )?;
            let ours = match self.await_greeting(patience) {
                Ok(greeted) => {
                    if number == 1 {
                        patience = (2 * start.elapsed()).max(SUSPECT_AFTER);
                    }
                    self.serve(greeted)?;
                    reason = None;
                    None
                }
                Err(why) => why,
            };
            let (code, theirs) = login.end();
            let said = Vec::from_iter(ours.into_iter().chain(theirs)).join(": ");
            reason = Some(said).filter(|said| !said.is_empty()).or(reason);
            if self.folder.is_none() {
                let code =
                    code.map_or("was killed".into(), |code| format!("exited with code {code}"));
                return Ok(
                    reason.unwrap_or(format!("the login {code} before ringway had started there"))
                );
            } else if code == Some(AGENT_IS_GONE.into()) {
                return Ok("ringway's agent there has ended".into());
            } else if self.is_last || self.is_dead() {
                let (silence, why) =
                    (text::duration(self.channel.silence()), reason.map(|why| format!(": {why}")));
                return Ok(format!(
                    "it has been out of reach for {silence}{}",
                    why.unwrap_or_default()
                ));
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    /// An error has the reason, unless ssh's own says more.
    fn await_greeting(&mut self, patience: Duration) -> Result<Greeted, Option<String>> {
        let mut progress_at = Instant::now();
        while !self.is_last && !self.is_dead() {
            match self.next() {
                Some(Change::Step(_, Step::Progress)) => {
                    progress_at = Instant::now();
                    (self.notify)(Update::LoggedIn);
                }
                Some(Change::Step(_, Step::Greeted(greeted))) => return Ok(greeted),
                Some(Change::Step(_, Step::Failed(why))) => return Err(why),
                _ if progress_at.elapsed() > patience => {
                    return Err(Some(format!(
                        "ssh got no answer within {}",
                        text::duration(patience)
                    )));
                }
                _ => {}
            }
        }
        Err(None)
    }

    /// Returns when the connection has ended, or has been silent for too long.
    fn serve(&mut self, Greeted { reader, writer, folder }: Greeted) -> Result<(), Failure> {
        self.folder = Some(folder);
        let (number, inbox, notify) = (self.number, self.inbox.0.clone(), Arc::clone(&self.notify));
        self.channel.connect(reader, writer, move |news| match news {
            Some(news) => notify(Update::News(news)),
            None => drop(inbox.send(Change::Ended(number))),
        })?;
        let limit = self.dead_after.map_or(SUSPECT_AFTER, |limit| (limit / 3).min(SUSPECT_AFTER));
        let mut closed_at = None::<Instant>;
        while self.channel.silence() < limit
            && closed_at.is_none_or(|at| at.elapsed() < EXIT_TIMEOUT)
        {
            match self.next() {
                Some(Change::Ended(_)) => break,
                Some(Change::Close) => closed_at = Some(Instant::now()),
                _ => {}
            }
        }
        Ok(())
    }

    /// The next change that is not of an earlier login, if one comes soon.
    fn next(&mut self) -> Option<Change> {
        match self.inbox.1.recv_timeout(TICK).ok()? {
            Change::Step(number, _) | Change::Ended(number) if number != self.number => None,
            change => {
                self.is_last |= matches!(change, Change::Hurry | Change::Close);
                Some(change)
            }
        }
    }

    fn is_dead(&self) -> bool {
        self.folder.is_some() && self.dead_after.is_some_and(|limit| self.channel.silence() > limit)
    }
}
