//! What a rank reads from its host: launchers' variables, host lists, interface selectors, our
//! settings' values, and the kernel's rows of interfaces and addresses.

#![no_main]

// These parsers are private to the `ringway` crate, so their source is included here.
#[allow(dead_code, reason = "the rest of it is words for errors")]
#[path = "../../../src/settings/forwarding.rs"]
mod forwarding;

use std::time::Instant;

use libfuzzer_sys::fuzz_target;
use ringway_base::log::Filter;
use ringway_base::{MAX_WORLD, text};
use ringway_bootstrap::{Explicit, RendezvousAddress, Variables, detect, parse_duration};
use ringway_fuzz::{Input, assert_printable};
use ringway_transport::interface::{self, Address, Class, Endpoint, Policy, Unused};

const LAUNCHERS: &str = "RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT \
    RINGWAY_RENDEZVOUS TORCHELASTIC_RUN_ID TORCHELASTIC_USE_AGENT_STORE OMPI_COMM_WORLD_RANK \
    OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_SIZE PMIX_NAMESPACE PMIX_SERVER_TMPDIR PMIX_RANK \
    PMI_RANK PMI_SIZE PMI_FD PMI_ID MPI_LOCALNRANKS SLURM_PROCID SLURM_STEP_NUM_TASKS \
    SLURM_STEP_ID SLURM_JOB_ID SLURM_STEP_NODELIST SLURM_HET_SIZE SLURM_DISTRIBUTION \
    SLURM_JOB_NODELIST_HET_GROUP_0 SLURM_JOB_NODELIST_PACK_GROUP_1 FLUX_TASK_RANK FLUX_JOB_SIZE \
    FLUX_JOB_NNODES KUBERNETES_SERVICE_HOST HOME RINGWAY_JOB SLURM_ARRAY_TASK_ID \
    SLURM_ARRAY_TASK_COUNT LSB_JOBID LSB_JOBINDEX AWS_BATCH_JOB_ID AWS_BATCH_JOB_NODE_INDEX";

fuzz_target!(|bytes: &[u8]| {
    let mut input = Input(bytes);
    let kind = input.below(5);
    let text = String::from_utf8_lossy(input.0);
    match kind {
        0 => values(&text),
        1 => selectors(&text),
        2 => launch([
            ("SLURM_PROCID", "0"),
            ("SLURM_STEP_NUM_TASKS", "2"),
            ("SLURM_STEP_ID", "0"),
            ("SLURM_JOB_ID", "7"),
            ("SLURM_STEP_NODELIST", text.split('|').next().unwrap_or_default()),
            ("SLURM_HET_SIZE", "2"),
            ("SLURM_JOB_NODELIST_HET_GROUP_0", text.split('|').nth(1).unwrap_or_default()),
        ]),
        3 => interface::fuzz_row(input.0),
        _ => launch(std::iter::from_fn(|| (!input.is_empty()).then(|| variable(&mut input)))),
    }
});

/// A launcher's variable, with a likely value or with any.
fn variable<'a>(input: &mut Input<'a>) -> (&'a str, &'a str) {
    let name = input.pick(&Vec::from_iter(LAUNCHERS.split(' ')));
    let likely = ["0", "1", "2", "localhost"].get(input.below(5)).copied();
    (name, likely.unwrap_or_else(|| str::from_utf8(input.chunk()).unwrap_or_default()))
}

fn values(text: &str) {
    if let Some(Some(duration)) = parse_duration(text) {
        assert!(!duration.is_zero() && Instant::now().checked_add(duration).is_some());
        assert_printable(text::duration(duration));
    }
    RendezvousAddress::parse(text).iter().for_each(rendezvous);
    if let Some(ports) = forwarding::parse_ports(text) {
        assert!(!ports.is_empty() && !ports.contains(&0));
    }
    for address in forwarding::Advertised::parse(text).unwrap_or_default().at(1) {
        assert!(address.port() != 0 && !address.ip().is_loopback());
    }
    drop(Filter::parse(text));
    let name = format!("RINGWAY_{text}");
    let warnings = Variables::from_pairs([(&*name, text)]).unknown(&["RINGWAY_LOG"]);
    warnings.iter().for_each(assert_printable);
}

/// Messages show an address in a form that can be pasted back.
fn rendezvous(rendezvous: &RendezvousAddress) {
    let shown = rendezvous.to_string();
    assert_printable(&shown);
    if let RendezvousAddress::Tcp { host, .. } = rendezvous
        && host.len() <= 254
    {
        assert_eq!(RendezvousAddress::parse(&shown).unwrap().to_string(), shown);
    }
}

fn launch<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) {
    match detect(&Variables::from_pairs(pairs), &Explicit::default()) {
        Ok(launch) => {
            assert!(launch.rank < launch.size && launch.size <= MAX_WORLD);
            assert!(launch.size == 1 || launch.rendezvous.is_some());
            launch.rendezvous.iter().for_each(rendezvous);
            launch.fallbacks.other_hosts.iter().for_each(assert_printable);
        }
        Err(fault) => assert_printable(fault),
    }
}

fn selectors(text: &str) {
    let names = ["RINGWAY_IFNAME", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"];
    let variables = Variables::from_pairs(names.into_iter().zip(text.split('|')));
    let policy = match Policy::read(None, |name| variables.text(name)) {
        Ok(policy) => policy,
        Err(fault) => return assert_printable(fault),
    };
    for loopback_job in [false, true] {
        let selection = policy.select(host(), loopback_job);
        assert_eq!(selection.addresses.len(), host().len());
        assert!(selection.endpoints().iter().all(|one| !["lo", "eth1"].contains(&&*one.nic)));
        selection.check("node1").err().into_iter().for_each(assert_printable);
    }
}

fn host() -> Vec<Address> {
    let address = |(label, ip, class, unused): (&str, &str, _, _)| Address {
        endpoint: Endpoint {
            nic: label.split(':').next().unwrap().into(),
            ip: ip.parse().unwrap(),
            prefix: 16,
            mbps: 0,
            mtu: 1500,
            class,
            preference: 0,
            tie: Default::default(),
            is_tunnel: false,
        },
        label: label.into(),
        fleeting: false,
        unused,
    };
    let all = [
        ("lo", "127.0.0.1", Class::Plain, Some(Unused::Loopback)),
        ("eth0", "10.0.0.1", Class::Plain, None),
        ("eth0", "fe80::1", Class::LinkLocal, None),
        ("eth1", "10.1.0.1", Class::Plain, Some(Unused::Down)),
        ("ib0:1", "fd00::7", Class::Plain, None),
        ("docker0", "172.17.0.1", Class::Internal, None),
        ("veth1", "fe80::2", Class::LinkLocal, None),
    ];
    all.map(address).into()
}
