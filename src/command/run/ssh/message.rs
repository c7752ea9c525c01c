//! What the launcher and an agent tell each other.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bincode::{Decode, Encode};

use crate::command::failure::Failure;
use crate::command::run::local::Plan;

/// From the launcher.
#[derive(Encode, Decode)]
pub enum Order {
    /// The first order, which [`News::Ready`] answers.
    Prepare(Preparation),
    /// Try these addresses of the rendezvous, and answer with [`News::Found`].
    Find(Vec<SocketAddr>),
    /// Start the ranks. Rank 0 gets input only if the launcher has any.
    Start {
        plan: Plan,
        has_input: bool,
    },
    Restart(usize),
    Signal(Vec<i32>),
    /// Bytes for a rank's stdin. None mean its end.
    Input(usize, Vec<u8>),
    /// So many bytes of output have been passed on.
    Taken(usize),
    /// End what still runs, and leave.
    Exit,
}

#[derive(Clone, Encode, Decode)]
pub struct Preparation {
    /// The launcher's working folder.
    pub folder: Vec<u8>,
    /// How long the launcher may be out of reach.
    pub dead_after: Option<Duration>,
    pub is_only_host: bool,
    /// On rank 0's host, the port to keep for the rendezvous, where 0 is any.
    pub rendezvous_port: Option<u16>,
    /// How many further ports to keep.
    pub own_ports: usize,
    /// What that host says to those that try its addresses.
    pub greeting: [u8; 16],
}

/// From an agent.
#[derive(Encode, Decode)]
pub enum News {
    Ready(Result<Ready, Failure>),
    /// For each address, why it does not lead to rank 0's host, if it does not.
    Found(Vec<Option<String>>),
    /// Bytes from a rank's stdout, which is stream 0, or its stderr. None mean the stream's end.
    Output {
        rank: usize,
        stream: usize,
        bytes: Vec<u8>,
    },
    /// A rank's request to the launcher's store.
    Request(usize, Vec<u8>),
    /// So many bytes of input have been passed on.
    Taken(usize),
    Ended(usize, Option<Failure>),
    /// After so many orders to start or restart, no process is left.
    Idle(usize),
    /// All that those processes wrote has been sent.
    Drained(usize),
}

#[derive(Clone, Encode, Decode)]
pub struct Ready {
    /// The host's addresses, best first.
    pub addresses: Vec<IpAddr>,
    pub rendezvous_port: u16,
    pub own_ports: Vec<u16>,
}
