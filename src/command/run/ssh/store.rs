//! A store in the launcher, which the ranks of `doctor` and `bench` reach through ssh. So they meet even where no host
//! reaches another, and can leave their reports where the user is.
//!
//! A rank's stdin is a socket, on which its agent passes requests and replies on.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use bincode::{Decode, Encode};
use parking_lot::Mutex;
use ringway_base::codec;
use ringway_bootstrap::{MAX_RESULT_BYTES, MemoryStore, Store};

use super::channel::read_frame;
use crate::command::failure::{Context, Failure};

/// Requests are served one at a time, so none may wait for long.
const MAX_WAIT: Duration = Duration::from_millis(200);

/// A rank's end.
pub struct LauncherStore(Mutex<File>);

/// What is left of a job when it has ended.
#[derive(Default)]
pub struct Remains {
    /// The hosts that it has started without, each with the reason.
    pub unreached: Vec<(String, String)>,
    pub(super) store: Arc<MemoryStore>,
}

#[derive(Encode, Decode)]
enum Request {
    Set(String, Vec<u8>),
    Get(String, Duration),
    Add(String, i64),
    Remove(String),
}

type Reply = Result<Option<Vec<u8>>, String>;

impl LauncherStore {
    pub fn open() -> Result<Arc<Self>, Failure> {
        let socket =
            io::stdin().as_fd().try_clone_to_owned().context("cannot reach the launcher")?;
        Ok(Arc::new(Self(Mutex::new(socket.into()))))
    }

    /// Leaves a report for [`Remains::reports`].
    pub fn leave_report(&self, text: &str) -> Result<(), Failure> {
        let leave = || {
            let number = self.add("reports", 1)?;
            let parts = text.as_bytes().chunks(MAX_RESULT_BYTES).chain([&[][..]]);
            (0..)
                .zip(parts)
                .try_for_each(|(part, bytes)| self.set(&format!("report/{number}/{part}"), bytes))
        };
        leave().context("cannot send the report to the launcher")
    }

    fn ask(&self, request: Request) -> io::Result<Option<Vec<u8>>> {
        let mut socket = self.0.lock();
        socket.write_all(&codec::frame(&request))?;
        codec::decode::<Reply>(&read_frame(&mut *socket, || ())?)?.map_err(io::Error::other)
    }
}

impl Store for LauncherStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.ask(Request::Set(key.into(), value.into())).map(drop)
    }

    fn get(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>> {
        self.ask(Request::Get(key.into(), wait))
    }

    fn add(&self, key: &str, amount: i64) -> io::Result<i64> {
        codec::decode(&self.ask(Request::Add(key.into(), amount))?.unwrap_or_default())
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        self.ask(Request::Remove(key.into())).map(drop)
    }

    fn is_loopback(&self) -> bool {
        std::env::var_os("WORLD_SIZE") == std::env::var_os("LOCAL_WORLD_SIZE")
    }
}

impl Remains {
    /// The whole reports that the ranks have left.
    pub fn reports(&self) -> impl Iterator<Item = String> {
        let whole = |number| {
            let mut bytes = Vec::new();
            for part in 0.. {
                match self.store.get(&format!("report/{number}/{part}"), Duration::ZERO).ok()?? {
                    last if last.is_empty() => break,
                    more => bytes.extend(more),
                }
            }
            String::from_utf8(bytes).ok()
        };
        (1..=self.store.add("reports", 0).unwrap_or(0)).filter_map(whole)
    }
}

/// The frame that answers the body of a rank's request.
pub(super) fn serve(store: &MemoryStore, request: &[u8]) -> Vec<u8> {
    let reply = codec::decode(request).and_then(|request| match request {
        Request::Set(key, value) => store.set(&key, &value).map(|()| None),
        Request::Get(key, wait) => store.get(&key, wait.min(MAX_WAIT)),
        Request::Add(key, amount) => store.add(&key, amount).map(|sum| Some(codec::encode(&sum))),
        Request::Remove(key) => store.remove(&key).map(|()| None),
    });
    codec::frame(&(reply.map_err(|error| error.to_string()) as Reply))
}
