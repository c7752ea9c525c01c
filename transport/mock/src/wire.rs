//! What an adapter does for a queue pair: one thread sends its writes, and one takes the peer's.

use std::collections::VecDeque;
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};
use parking_lot::{Condvar, Mutex};

use crate::abi;
use crate::completions::Queue;
use crate::device::Adapter;

pub(crate) const WRONG_LOCAL_KEY: u32 = 4;
pub(crate) const WRONG_REMOTE_KEY: u32 = 10;
pub(crate) const RETRIES_EXCEEDED: u32 = 12;
const NO_RECEIVE: u32 = 13;
const FULL_MEMBER: u16 = 1 << 15;

/// A queue pair and its threads.
pub(crate) struct Running {
    pub(crate) pair: Arc<Pair>,
    threads: [JoinHandle<()>; 2],
}

pub(crate) struct Pair {
    pub(crate) number: u32,
    pub(crate) adapter: Arc<Adapter>,
    pub(crate) cap: abi::QpCap,
    pub(crate) state: Mutex<State>,
    changed: Condvar,
    queue: Arc<Queue>,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) pkey_index: u16,
    pub(crate) peer: u32,
    pub(crate) psn: u32,
    pub(crate) their_psn: u32,
    pub(crate) dlid: u16,
    pub(crate) dgid: [u8; 16],
    pub(crate) sgid: [u8; 16],
    /// The traffic class and the service level.
    pub(crate) priority: (u8, u8),
    pub(crate) timeout: u8,
    pub(crate) retries: u8,
    pub(crate) receives: VecDeque<u64>,
    sends: VecDeque<Request>,
    /// The entries of the send queue that are in use. A signalled write frees its own and all before it.
    occupied: u32,
    sockets: Vec<UnixStream>,
    is_stopped: bool,
}

pub(crate) struct Request {
    pub(crate) id: u64,
    pub(crate) bytes: Range<usize>,
    pub(crate) local_key: u32,
    pub(crate) inline: Option<Vec<u8>>,
    pub(crate) address: u64,
    pub(crate) remote_key: u32,
    pub(crate) immediate: u32,
    pub(crate) is_signalled: bool,
}

/// What goes before a write's bytes. The answer is a status.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    switch: u64,
    address: u64,
    dgid: [u8; 16],
    dlid: u16,
    pkey: u16,
    source: u32,
    psn: u32,
    remote_key: u32,
    len: u32,
    immediate: u32,
}

fn socket_address(number: u32) -> SocketAddr {
    let name = format!("ringway-verbs-mock-{number}");
    // An abstract name is seen only in its own network namespace.
    match std::env::var_os("MOCK_FABRIC") {
        Some(folder) => {
            SocketAddr::from_pathname(std::path::Path::new(&folder).join(name)).unwrap()
        }
        None => SocketAddr::from_abstract_name(name).unwrap(),
    }
}

impl Running {
    /// Afterwards the queue pair touches no memory.
    pub(crate) fn stop(self) {
        let mut state = self.pair.state.lock();
        state.is_stopped = true;
        state.sockets.iter().for_each(|socket| _ = socket.shutdown(Shutdown::Both));
        drop(state);
        self.pair.changed.notify_all();
        let _ = UnixStream::connect_addr(&socket_address(self.pair.number));
        self.threads.into_iter().for_each(|thread| thread.join().unwrap());
    }
}

impl Pair {
    pub(crate) fn start(adapter: Arc<Adapter>, queue: Arc<Queue>, cap: abi::QpCap) -> Running {
        let numbers = (0..).map(|attempt: u32| RandomState::new().hash_one(attempt) as u32 >> 8);
        let bind = |number| Some((number, UnixListener::bind_addr(&socket_address(number)).ok()?));
        let (number, listener) = numbers.take(100).find_map(bind).expect("a free number");
        let pair = Arc::new(Self {
            number,
            adapter,
            cap,
            state: Mutex::default(),
            changed: Condvar::new(),
            queue,
        });
        let (sender, receiver) = (Arc::clone(&pair), Arc::clone(&pair));
        let threads = [
            thread::spawn(move || sender.send_all()),
            thread::spawn(move || {
                _ = listener.accept().and_then(|(socket, _)| receiver.receive_all(socket))
            }),
        ];
        Running { pair, threads }
    }

    /// Returns false if the send queue is full.
    pub(crate) fn post(&self, request: Request) -> bool {
        let mut state = self.state.lock();
        let has_room = state.occupied < self.cap.max_send_wr;
        state.occupied += u32::from(has_room);
        state.sends.extend(has_room.then_some(request));
        self.changed.notify_all();
        has_room
    }

    /// Ends with the first write that fails.
    fn send_all(&self) {
        let (mut socket, mut unreported) = (None, 0);
        loop {
            let mut state = self.state.lock();
            self.changed
                .wait_while(&mut state, |state| state.sends.is_empty() && !state.is_stopped);
            let Some(request) = state.sends.pop_front().filter(|_| !state.is_stopped) else {
                return;
            };
            drop(state);
            let status = self.send(&request, &mut socket).unwrap_or(RETRIES_EXCEEDED);
            let mut state = self.state.lock();
            if status == RETRIES_EXCEEDED {
                let patience =
                    Duration::from_nanos(4096 << state.timeout) * (u32::from(state.retries) + 1);
                self.changed.wait_while_for(&mut state, |state| !state.is_stopped, patience);
            }
            unreported += 1;
            if (request.is_signalled || status != abi::WC_SUCCESS) && !state.is_stopped {
                state.occupied -= std::mem::take(&mut unreported);
                let mut completion = abi::Wc::zeroed();
                (completion.wr_id, completion.status, completion.opcode) = (request.id, status, 1);
                self.queue.push(completion);
            }
            if status != abi::WC_SUCCESS {
                return;
            }
        }
    }

    fn send(&self, request: &Request, socket: &mut Option<UnixStream>) -> io::Result<u32> {
        let Request { ref bytes, local_key, ref inline, address, remote_key, immediate, .. } =
            *request;
        let read = || {
            let regions = self.adapter.regions.read();
            let (region, _) = regions.get(&local_key)?;
            (region.start <= bytes.start && bytes.end <= region.end).then(|| {
                // SAFETY: the bytes are registered, and stay so while the lock is held.
                unsafe { std::slice::from_raw_parts(bytes.start as *const u8, bytes.len()) }
                    .to_vec()
            })
        };
        let Some(payload) = inline.clone().or_else(read) else { return Ok(WRONG_LOCAL_KEY) };
        let State { peer, psn, dlid, dgid, pkey_index, .. } = *self.state.lock();
        let socket = match socket {
            Some(socket) => socket,
            None => socket.insert(self.keep(UnixStream::connect_addr(&socket_address(peer))?)?),
        };
        let (switch, pkey, len) =
            (self.switch()?, self.adapter.pkey(pkey_index), payload.len() as u32);
        let header = Header {
            switch,
            address,
            dgid,
            dlid,
            pkey,
            source: self.number,
            psn,
            remote_key,
            len,
            immediate,
        };
        let mut status = 0;
        socket.write_all(&[bytes_of(&header), &payload].concat())?;
        socket.read_exact(bytes_of_mut(&mut status)).map(|()| status)
    }

    fn receive_all(&self, socket: UnixStream) -> io::Result<()> {
        let (mut socket, mut header) = (self.keep(socket)?, Header::zeroed());
        loop {
            socket.read_exact(bytes_of_mut(&mut header))?;
            let mut payload = vec![0; header.len as usize];
            socket.read_exact(&mut payload)?;
            let status = if self.is_meant(&header) {
                self.receive(&header, &payload)
            } else {
                RETRIES_EXCEEDED
            };
            socket.write_all(bytes_of(&status))?;
        }
    }

    /// Whether a packet would get here, and be taken for one of this connection's.
    fn is_meant(&self, header: &Header) -> bool {
        let state = self.state.lock();
        let is_addressed = match self.adapter.lid() {
            0 => header.dgid == state.sgid,
            lid => {
                let pkey = self.adapter.pkey(state.pkey_index);
                header.dlid == lid
                    && (pkey ^ header.pkey) & !FULL_MEMBER == 0
                    && (pkey | header.pkey) >= FULL_MEMBER
            }
        };
        is_addressed
            && self.switch().is_ok_and(|switch| switch == header.switch)
            && (header.source, header.psn) == (state.peer, state.their_psn)
    }

    fn receive(&self, header: &Header, payload: &[u8]) -> u32 {
        let (regions, start) = (self.adapter.regions.read(), header.address as usize);
        if !payload.is_empty() {
            let allows = |(region, access): &&(Range<usize>, i32)| {
                access & abi::ACCESS_REMOTE_WRITE != 0
                    && region.start <= start
                    && start + payload.len() <= region.end
            };
            let Some((region, _)) = regions.get(&!header.remote_key).filter(allows) else {
                return WRONG_REMOTE_KEY;
            };
            // SAFETY: the bytes are registered for remote writes, and stay so while the lock is held.
            unsafe {
                std::ptr::copy_nonoverlapping(payload.as_ptr(), start as *mut u8, payload.len())
            };
            self.adapter.log("write", format_args!("{} {}", payload.len(), region.len()));
        }
        let Some(id) = self.state.lock().receives.pop_front() else { return NO_RECEIVE };
        let mut completion = abi::Wc::zeroed();
        (completion.wr_id, completion.opcode) = (id, abi::WC_RECV_RDMA_WITH_IMM);
        (completion.byte_len, completion.imm_data) = (header.len, header.immediate);
        self.queue.push(completion);
        abi::WC_SUCCESS
    }

    /// The switch that the port is cabled to, unless the port is down.
    fn switch(&self) -> io::Result<u64> {
        let mut hasher = DefaultHasher::new();
        self.adapter.read("switch").hash(&mut hasher);
        self.adapter.is_active().then(|| hasher.finish()).ok_or(io::ErrorKind::NetworkDown.into())
    }

    /// Notes a socket, so that stopping can shut it down.
    fn keep(&self, socket: UnixStream) -> io::Result<UnixStream> {
        let mut state = self.state.lock();
        state.sockets.push(socket.try_clone()?);
        if state.is_stopped { Err(io::ErrorKind::ConnectionAborted.into()) } else { Ok(socket) }
    }
}
