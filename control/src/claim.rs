//! A process's claim to a rank, which it makes at a rendezvous, and the answers that it can get.

use std::time::Duration;

use bincode::{Decode, Encode};
use ringway_base::{Fault, codec, digest, os, text};

/// For so long after start-up, a second claim to a rank is taken as a sign that two jobs have mixed.
pub const FIRST_MINUTE: Duration = Duration::from_secs(60);
const MAX_LABEL_BYTES: usize = 256;
/// Enough for a script that a rank runs through a shell and a launcher.
const MAX_ANCESTORS: usize = 4;
const MAX_ID_BYTES: usize = 80;

/// All that tells one job from another.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct JobName {
    /// A digest of the whole label, since `label` is cut to fit in a handshake.
    digest: u64,
    label: String,
    /// What schedulers call it, by kind. A rank that was started through ssh has none, so only two values can differ.
    scheduler_ids: Vec<(String, String)>,
}

impl JobName {
    /// The name of a job with this label from its launcher, and these ids.
    pub fn new(label: &str, scheduler_ids: &[(String, String)]) -> Self {
        let cut = |(kind, id): &(String, String)| (kind.clone(), text::printable(id, MAX_ID_BYTES));
        Self {
            digest: digest(label.as_bytes()),
            label: text::printable(label, MAX_LABEL_BYTES),
            scheduler_ids: scheduler_ids.iter().map(cut).collect(),
        }
    }

    /// A digest of its schedulers' ids, if it has any.
    pub fn digest_of_ids(&self) -> Option<u64> {
        (!self.scheduler_ids.is_empty()).then(|| digest(&codec::encode(&self.scheduler_ids)))
    }

    /// If the two jobs are known to differ, what to call this one and the other.
    pub fn difference(&self, other: &Self) -> Option<[String; 2]> {
        if self.digest != other.digest {
            return Some([self, other].map(|name| {
                match text::printable(&name.label, MAX_LABEL_BYTES) {
                    label if label.is_empty() => "a job with no label".into(),
                    label => format!("job \"{label}\""),
                }
            }));
        }
        self.scheduler_ids.iter().find_map(|(kind, ours)| {
            let (_, theirs) =
                other.scheduler_ids.iter().find(|(other, id)| other == kind && id != ours)?;
            Some(
                [ours, theirs].map(|id| text::printable(&format!("{kind} {id}"), 2 * MAX_ID_BYTES)),
            )
        })
    }
}

/// What a process says of itself when it asks for a rank. Nothing vouches for it but the key that it has proved.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Claim {
    /// Its job.
    pub job: JobName,
    /// The rank that it wants.
    pub rank: u32,
    /// The size of its job.
    pub size: u32,
    /// Who it is.
    pub process: Process,
    /// A random number that stands for it in this attempt.
    pub nonce: [u8; 16],
    /// If it found the address in the home folder, the random number beside it. Only the server that wrote it accepts it.
    pub ticket: Option<u128>,
}

/// A process that claims a rank.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Process {
    /// The name of its host. It is not safe to print.
    pub host: String,
    /// Its id there.
    pub pid: u32,
    /// The id of its parent, and those of the next few ancestors.
    pub ancestors: Vec<u32>,
}

impl Process {
    /// This process.
    pub fn here() -> Self {
        Self {
            host: os::host_name(),
            pid: std::process::id(),
            ancestors: os::ancestors().take(MAX_ANCESTORS).collect(),
        }
    }
}

/// The answer to a [`Claim`].
#[derive(Debug, Encode, Decode)]
pub enum Answer {
    /// The store that rank 0 serves takes the connection.
    Welcome,
    /// That store has too many connections.
    Full,
    /// The address is another job's. One that has started does not give its name, which would let a stranger pass for it.
    OtherJob(Option<JobName>),
    /// A job has started there, and cannot say yet whether the rank's holder is alive.
    Undecided,
    /// A job has started there, and has no objection. It still holds its port.
    Running,
    /// The rank's holder is alive. The fault names both.
    Taken(Fault),
}

/// How a job that has started treats further claims.
#[derive(Clone, Debug)]
pub struct Rules {
    /// Its name.
    pub name: JobName,
    /// Whether only those who had a secret could take part in its start-up.
    pub is_closed: bool,
    /// Whether it holds the rendezvous address. A store is free for other jobs after the first minute.
    pub holds_address: bool,
}

/// The fault of a rank that the processes `first` and `second` both claim.
pub fn duplicate(rank: u32, first: &str, second: &str) -> Fault {
    let text = format!("two processes claim rank {rank}: ({first}) and ({second})");
    Fault::new(ringway_base::FaultKind::Mismatch, text)
        .blaming(rank)
        .note("give each process a rank of its own; if they are two jobs, give each its own port, folder or store")
}

#[test]
fn jobs_differ_by_their_labels_or_by_an_id_that_both_have() {
    let name = |label, ids: &[(&str, &str)]| {
        JobName::new(label, &Vec::from_iter(ids.iter().map(|&(kind, id)| (kind.into(), id.into()))))
    };
    let ours = name("", &[("Slurm job", "5"), ("Slurm step", "5.0")]);
    for same in [name("", &[]), name("", &[("Slurm job", "5")]), name("", &[("PBS job", "6")])] {
        assert_eq!((ours.difference(&same), same.difference(&ours)), (None, None));
    }
    let step = name("", &[("Slurm job", "5"), ("Slurm step", "5.1")]);
    assert_eq!(ours.difference(&step).unwrap(), ["Slurm step 5.0", "Slurm step 5.1"]);
    assert_eq!(ours.difference(&name("b", &[])).unwrap(), ["a job with no label", "job \"b\""]);
}
