//! A store in the launcher, which the ranks of `doctor` and `bench` reach through ssh. So they meet even where no host
//! reaches another, and can leave their reports where the user is.
//!
//! A rank's stdin is a socket, on which its agent passes requests and replies on. Rank 0 reads from every rank and writes to every
//! rank at each barrier, and ssh may have a long round trip. So a write has no reply, and a read brings further keys along.

use std::collections::HashMap;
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
pub struct LauncherStore {
    socket: Mutex<File>,
    /// Values that have come before they were asked for.
    read_ahead: Mutex<HashMap<String, Vec<u8>>>,
}

/// What is left of a job when it has ended.
#[derive(Default)]
pub struct Remains {
    /// The hosts that it has started without, each with the reason.
    pub unreached: Vec<(String, String)>,
    pub(super) ranks: usize,
    pub(super) store: Arc<MemoryStore>,
}

#[derive(Encode, Decode)]
enum Request {
    Set(String, Vec<u8>),
    Remove(String),
    Get(String, Duration),
    Add(String, i64),
}

/// The value that was asked for, and those of the keys that follow it.
type Reply = Result<Vec<Vec<u8>>, String>;

impl LauncherStore {
    pub fn open() -> Result<Arc<Self>, Failure> {
        let socket =
            io::stdin().as_fd().try_clone_to_owned().context("cannot reach the launcher")?;
        Ok(Arc::new(Self { socket: Mutex::new(socket.into()), read_ahead: Mutex::default() }))
    }

    /// Leaves the report of `rank` for [`Remains::reports`].
    pub fn leave_report(&self, rank: usize, text: &str) -> Result<(), Failure> {
        let parts = text.as_bytes().chunks(MAX_RESULT_BYTES).chain([&[][..]]);
        let sent =
            (0..).zip(parts).try_for_each(|(part, bytes)| self.set(&report_key(rank, part), bytes));
        // A reply shows that the writes before it have arrived.
        sent.and_then(|()| self.add("reports", 1))
            .map(drop)
            .context("cannot send the report to the launcher")
    }

    fn tell(&self, request: Request) -> io::Result<()> {
        self.socket.lock().write_all(&codec::frame(&request))
    }

    fn ask(&self, request: Request) -> io::Result<Vec<Vec<u8>>> {
        let mut socket = self.socket.lock();
        socket.write_all(&codec::frame(&request))?;
        codec::decode::<Reply>(&read_frame(&mut *socket, || ())?)?.map_err(io::Error::other)
    }
}

impl Store for LauncherStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.tell(Request::Set(key.into(), value.into()))
    }

    fn get(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>> {
        if let Some(value) = self.read_ahead.lock().remove(key) {
            return Ok(Some(value));
        }
        let mut values = self.ask(Request::Get(key.into(), wait))?.into_iter();
        let value = values.next();
        self.read_ahead.lock().extend(following(key).zip(values));
        Ok(value)
    }

    fn add(&self, key: &str, amount: i64) -> io::Result<i64> {
        codec::decode(&self.ask(Request::Add(key.into(), amount))?.concat())
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        self.tell(Request::Remove(key.into()))
    }

    fn is_loopback(&self) -> bool {
        std::env::var_os("WORLD_SIZE") == std::env::var_os("LOCAL_WORLD_SIZE")
    }
}

impl Remains {
    /// The whole reports that the ranks have left, each with its rank, in order.
    pub fn reports(&self) -> impl Iterator<Item = (usize, String)> {
        let whole = |rank| {
            let mut bytes = Vec::new();
            for part in 0.. {
                match self.store.get(&report_key(rank, part), Duration::ZERO).ok()?? {
                    last if last.is_empty() => break,
                    more => bytes.extend(more),
                }
            }
            Some((rank, String::from_utf8(bytes).ok()?))
        };
        (0..self.ranks).filter_map(whole)
    }
}

/// Serves the body of a rank's request, and returns the frame that answers it, if it has an answer.
pub(super) fn serve(store: &MemoryStore, request: &[u8]) -> Option<Vec<u8>> {
    let reply = match codec::decode(request) {
        Ok(Request::Set(key, value)) => return store.set(&key, &value).ok().and(None),
        Ok(Request::Remove(key)) => return store.remove(&key).ok().and(None),
        Ok(Request::Get(key, wait)) => store.get(&key, wait.min(MAX_WAIT)).map(|first| {
            let further = following(&key).map(|key| store.get(&key, Duration::ZERO).ok().flatten());
            let mut bytes = 0;
            let mut has_room = |value: &Vec<u8>| {
                bytes += value.len();
                bytes <= MAX_RESULT_BYTES
            };
            [first]
                .into_iter()
                .chain(further)
                .map_while(|value| value.filter(&mut has_room))
                .collect()
        }),
        Ok(Request::Add(key, amount)) => {
            store.add(&key, amount).map(|sum| vec![codec::encode(&sum)])
        }
        Err(error) => Err(error),
    };
    Some(codec::frame(&(reply.map_err(|error| error.to_string()) as Reply)))
}

/// The keys after one that ends in a number. The rendezvous writes each such key once, and reads them in order.
fn following(key: &str) -> impl Iterator<Item = String> {
    let numbered =
        key.rsplit_once('/').and_then(|(stem, number)| Some((stem, number.parse::<u32>().ok()?)));
    numbered.into_iter().flat_map(|(stem, number)| {
        (u64::from(number) + 1..).map(move |next| format!("{stem}/{next}"))
    })
}

fn report_key(rank: usize, part: usize) -> String {
    format!("report/{rank}/{part}")
}
