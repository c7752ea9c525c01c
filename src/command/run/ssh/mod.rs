//! Ranks on other hosts, started through the system's `ssh`.
//!
//! ```text
//! launcher's host                       each other host
//! supervisor
//! `- remote        all hosts            sh            `agent.sh`: keeps a copy of this command in a private folder
//!    `- session    one host             `- agent      starts, watches and ends that host's ranks
//!       `- login   one `ssh`  <------>     `- ranks
//! ```
//!
//! The supervisor makes every decision, as it does for ranks on its own host. An agent decides only one thing: it ends its
//! ranks when the launcher has been out of reach for too long. Until then, a new login can join it through a Unix socket.

mod agent;
mod channel;
mod login;
mod master;
mod message;
mod remote;
mod session;
mod store;
mod streams;

pub use agent::{Args as AgentArgs, main as agent};
pub use remote::Remote;
pub use store::{LauncherStore, Remains};
