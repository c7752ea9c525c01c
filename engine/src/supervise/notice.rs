//! What supervisors tell each other through the control plane.

use bincode::{Decode, Encode};
use ringway_base::Fault;
use ringway_transport::link::{GroupId, Offsets};

use super::progress::{ProgressReport, RankProgress};
use super::shrink::message::PaxosMessage;
use crate::signature::Signature;
use crate::status::Activity;
use ringway_base::RankSet;

#[derive(Debug, Encode, Decode)]
pub enum Notice {
    /// The sender has been waiting for the receiver: in this call, or for a message.
    Waiting {
        group: GroupId,
        call: Option<(u64, Signature)>,
        /// Whether its program is waiting too, and not doing something else.
        blocked: bool,
    },
    /// The sender's end of their link is waiting for an answer, and has got this far.
    Stalled(Offsets),
    /// The sender has closed their link for good: for this fault, or else on reading the receiver's goodbye.
    LinkClosed(Option<Fault>),
    /// The sender has closed the group without making this call, for this reason.
    ClosedEarly {
        group: GroupId,
        call: u64,
        why: String,
    },
    /// The group has failed. If that is for want of a member, so many of its calls may still complete.
    Failed {
        group: GroupId,
        fault: Fault,
        completed: Option<u64>,
    },
    /// Every group has failed, and none may go on by shrinking.
    JobFailed(Fault),
    /// These ranks are to give their progress in the group, with the signature of `call` if that is given.
    AskProgress {
        topic: u64,
        whom: RankSet,
        group: GroupId,
        call: Option<u64>,
    },
    Progress {
        topic: u64,
        group: GroupId,
        progress: RankProgress,
    },
    Report {
        group: GroupId,
        report: ProgressReport,
    },
    /// All ranks are to say what they are doing, for `ringway status`.
    AskActivity {
        topic: u64,
    },
    Activity {
        topic: u64,
        activity: Activity,
    },
    Shrink {
        group: GroupId,
        message: PaxosMessage,
        /// The failure that the proposer is shrinking the group for. This may overtake the flood of that failure.
        cause: Option<Fault>,
    },
}
