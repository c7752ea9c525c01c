//! The report. These types are the JSON format too: see docs/doctor.md before changing one. A field that the
//! first release lacks needs a default, since its reports must still be read.

use ringway_base::text::printable;
use serde::{Deserialize, Serialize};

use crate::names;

pub(crate) const VERSION: u32 = 1;

/// What the doctor found. Its `Display` is the text for a terminal. Every string in it is safe to print.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    pub(crate) version: u32,
    pub(crate) ringway: String,
    /// In one word.
    pub verdict: Verdict,
    /// In one sentence.
    pub summary: String,
    /// How many ranks the job has.
    pub ranks: usize,
    /// The ranks that never arrived, or went away.
    pub missing_ranks: Vec<usize>,
    /// Whether only a sample of the pairs was tried.
    pub sampled: bool,
    /// The hosts, in order of their lowest rank. Everything else names a host by its index here.
    pub hosts: Vec<Host>,
    /// The networks.
    pub networks: Vec<Network>,
    /// Interfaces that are not meant to join hosts, such as `docker0`, and were not tried.
    pub ignored_cards: Vec<String>,
    /// Every interface and RDMA port of every host.
    #[serde(default)]
    pub interfaces: Vec<Interface>,
    /// What was not tested, apart from whole interfaces.
    #[serde(default)]
    pub untested: Vec<String>,
    /// The hosts on which no rank could be started. They are not among [`hosts`](Self::hosts).
    #[serde(default)]
    pub unreached_hosts: Vec<String>,
    /// What has changed since an earlier report, if this one was [compared](Self::compare) with one.
    pub changes: Option<Vec<Change>>,
    /// Faults first, and then advice.
    pub findings: Vec<Finding>,
    /// Whether an allreduce on all ranks gave the right result.
    pub checked: bool,
    /// Lines for a shell, with the settings under which it did.
    pub exports: Vec<String>,
    /// Which of those settings were tried, and which are inferred.
    #[serde(default)]
    pub exports_basis: Vec<String>,
    /// Whether this rank should show the report: it is rank 0, or cannot count on rank 0 to.
    #[serde(skip)]
    pub is_spokesman: bool,
}

/// The state of a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Verdict {
    /// No network has a fault.
    Sound,
    /// ringway can join all ranks, but a network has a fault.
    Flawed,
    /// ringway cannot join all ranks.
    Split,
    /// Some ranks are missing, or the deadline came before a fault was found or ruled out.
    Incomplete,
}

/// One host.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Host {
    /// The kernel's name for it.
    pub name: String,
    /// Its ranks.
    pub ranks: Vec<usize>,
    /// Each as `NIC ADDRESS/PREFIX`.
    pub addresses: Vec<String>,
}

/// One interface or RDMA port of one host.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Interface {
    /// Its host.
    pub host: usize,
    /// `eth0`, or `mlx5_0:1`.
    pub name: String,
    /// What the doctor makes of it.
    pub verdict: InterfaceVerdict,
    /// Why it was not tested, if it was not.
    pub why_untested: Option<String>,
}

/// The state of an [`Interface`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum InterfaceVerdict {
    /// Nothing is known of it.
    Untested,
    /// It reaches other hosts, and no finding points at it.
    Sound,
    /// A finding points at it.
    Faulty,
}

/// One difference from an earlier report.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Change {
    /// Whether it is for the worse.
    pub is_worse: bool,
    /// In words.
    pub text: String,
}

/// Addresses that are meant to reach each other; or all RDMA ports.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Network {
    /// Its interfaces' names, or `verbs`.
    pub name: String,
    /// Its subnets.
    pub subnets: Vec<String>,
    /// Whether host names resolve to it.
    pub is_default: bool,
    /// Its hosts, in sets that reach each other with no slow uplink between.
    pub islands: Vec<Vec<usize>>,
    /// The paths that were tried.
    pub paths: Vec<Path>,
}

/// One direction between two hosts.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Path {
    /// The host that dialled and sent.
    pub from: usize,
    /// The other.
    pub to: usize,
    /// Whether it works.
    pub outcome: Outcome,
    /// The quickest of ten round trips, in microseconds.
    pub round_trip_us: Option<f32>,
    /// The payload that one connection delivers, in Mbit/s.
    pub mbps: Option<f32>,
    /// The largest packet that is known to pass.
    pub mtu: Option<u32>,
    /// The fraction of its packets that it loses with no load.
    pub loss: Option<f32>,
    /// What one connection delivers while all hosts send, in Mbit/s.
    pub loaded_mbps: Option<f32>,
    /// Whether a processor limited [`mbps`](Self::mbps), so that the path itself may be faster.
    #[serde(default)]
    pub is_cpu_bound: bool,
}

/// What came of dialling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// The right rank answered, and full-size packets crossed both ways.
    Works,
    /// The interface has no route there.
    NoRoute,
    /// The connection was refused.
    Refused,
    /// Nothing came back.
    NoReply,
    /// Something answered that is not the rank, or both hosts have the address.
    WrongProcess,
    /// Small packets pass, and large ones do not.
    LargePacketsStall,
    /// Something else, which a finding spells out.
    Failed,
}

/// One thing that is wrong, or worth knowing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// What it is about.
    pub kind: FindingKind,
    /// Whether it counts for the verdict. If not, it is advice.
    pub is_fault: bool,
    /// An index into the networks, if it is about one.
    pub network: Option<usize>,
    /// The hosts to look at.
    pub hosts: Vec<usize>,
    /// In words.
    pub text: String,
}

/// What a [`Finding`] is about. Those from `HostName` on are advice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FindingKind {
    /// Ranks never arrived, or went away.
    Missing,
    /// The allreduce failed.
    CannotJoin,
    /// An interface or an RDMA port does not work, though its like on other hosts do.
    BrokenInterface,
    /// Hosts have the same address.
    DuplicateAddress,
    /// Paths fail; their [`Outcome`] says how.
    Unreachable,
    /// Paths fail whose opposite direction works.
    OneWay,
    /// Some hosts are not on a network at all.
    Partial,
    /// Packets are lost with no load.
    Loss,
    /// Some round trips are much longer than the others.
    Latency,
    /// A host is slower than the others.
    SlowHost,
    /// Hosts fall into sets that are much slower between than within.
    SlowUplink,
    /// Paths are slow, though their hosts are not.
    SlowPath,
    /// Racks get less than their hosts' speed when all hosts send at once.
    Oversubscribed,
    /// Paths are slow when all hosts send at once, and no racks explain it.
    Congested,
    /// A host's name resolves to nothing, to loopback, or to a network that does not join all hosts.
    HostName,
    /// A setting differs between ranks.
    Settings,
    /// MTUs differ on one network.
    Mtu,
    /// Interfaces in one subnet receive each other's packets.
    Arp,
    /// Ranks would take the same GPU.
    SharedGpu,
    /// The limit on descriptors or on locked memory is low.
    Limit,
    /// A host has RDMA devices that cannot be used.
    NoVerbs,
    /// The deadline came before all was measured.
    Unfinished,
}

impl Report {
    /// The report as JSON, with a `version`.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("plain data becomes JSON") + "\n"
    }

    /// Reads what [`to_json`](Self::to_json) has written, in this release or an earlier one. Its strings are as the
    /// text has them, so they are safe to print only if the text can be trusted.
    ///
    /// # Errors
    ///
    /// With the reason, if the text is no such report.
    pub fn from_json(text: &str) -> Result<Self, String> {
        let report: Self =
            serde_json::from_str(text).map_err(|error| printable(&error.to_string(), 300))?;
        if report.version != VERSION {
            return Err(format!(
                "its version is {}, and this release reads version {VERSION}",
                report.version
            ));
        }
        let paths = report
            .networks
            .iter()
            .flat_map(|network| &network.paths)
            .flat_map(|path| [path.from, path.to]);
        match paths
            .chain(report.interfaces.iter().map(|interface| interface.host))
            .find(|&host| host >= report.hosts.len())
        {
            Some(host) => {
                Err(format!("it refers to host {host}, and has only {}", report.hosts.len()))
            }
            None => Ok(report),
        }
    }

    /// Adds the hosts on which a launcher could start no rank, each with the reason.
    #[doc(hidden)]
    pub fn add_unreached(&mut self, hosts: &[(String, String)]) {
        if hosts.is_empty() {
            return;
        }
        let finding = |(name, why): &(String, String)| {
            Finding::new(
                FindingKind::Missing,
                None,
                [],
                printable(&format!("{name} cannot be reached: {why}"), 1000),
            )
        };
        self.findings.splice(..0, hosts.iter().map(finding));
        self.unreached_hosts.extend(hosts.iter().map(|(name, _)| printable(name, 300)));
        let unreached = names::hosts(self.unreached_hosts.iter().map(String::as_str));
        self.summary = format!("{unreached} could not be reached. Of the rest: {}", self.summary);
        self.verdict = Verdict::Incomplete;
    }
}

impl Verdict {
    /// The exit code of `ringway doctor`.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Sound => 0,
            Self::Flawed => 3,
            Self::Split => 4,
            Self::Incomplete => 5,
        }
    }
}

impl FindingKind {
    /// Whether such a finding is a fault of its hosts' interfaces, and not of the switches between them.
    pub(crate) fn is_of_interfaces(self) -> bool {
        use FindingKind::{
            BrokenInterface, DuplicateAddress, Latency, Loss, OneWay, SlowHost, SlowPath,
            Unreachable,
        };
        matches!(
            self,
            BrokenInterface
                | DuplicateAddress
                | Unreachable
                | OneWay
                | Loss
                | Latency
                | SlowHost
                | SlowPath
        )
    }
}

impl Finding {
    pub(crate) fn new(
        kind: FindingKind,
        network: Option<usize>,
        hosts: impl IntoIterator<Item = usize>,
        text: String,
    ) -> Self {
        let hosts = hosts.into_iter().collect();
        Self { kind, is_fault: kind < FindingKind::HostName, network, hosts, text }
    }
}
