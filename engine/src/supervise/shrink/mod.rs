//! The survivors of a failed group agree on one new group.
//!
//! This is single-decree Paxos among the old group's members. A quorum is more than half of them, or
//! exactly half with the lowest; any two quorums share a rank, so whatever is lost, delayed or cut
//! off, at most one new group is ever decided on. Who is thought dead affects only whom a proposer
//! waits for.
//!
//! ```text
//! proposer, by flood                        each member, by reply
//!   Prepare, again and again          ->    Promise if it has called `shrink`, else Away or Closed
//!   Prepare once more, when all have  ->    Promise, which shows that it still lives
//!   Propose the survivors             ->    Accepted
//!   Decided
//! ```
//!
//! If every member that is absent has exited, as the kernel of a present one says, the present ones need no majority.
//! They must then all accept, and from then on ignore the others' last messages. No living member can have another
//! decision, since it would answer with that instead of accepting.
//!
//! `admit` decides its group's successor here too. Each promise says whether its rank has formed the larger group.
//!
//! Any member that has called `shrink` becomes the proposer if it hears none, the lowest first.

mod instance;
pub mod message;
mod paxos;
mod proposer;
pub mod shrinks;
