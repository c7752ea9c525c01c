//! What somebody on the path between two ranks can read, and what comes of their changing it.

use std::fs;
use std::path::Path;

use ringway::{Endpoint, ErrorKind, Group, Op, Result};

use crate::checks::{cluster, fails, nodes, on_lan};
use crate::common::job::{Job, parameter};
use crate::common::{assert_mentions, wait_until};
use crate::healing::stream::{Stream, sums};
use crate::lab::daemons::Daemon;
use crate::lab::{Host, Lab};

const PAYLOAD: &[u8; 16] = b"the secret data!";
const COPIES: usize = 20_000;
/// Rank 0 aborts a group for this reason, which travels over the control plane.
const LABEL: &str = "the secret label";

/// Two hosts, each in a subnet of its own, and a router between them.
fn routed(subnets: [&str; 2]) -> Option<Lab> {
    let [west, east] = [("west", subnets[0]), ("east", subnets[1])];
    let host = |(name, subnet): (&str, _)| {
        Host::new(name)
            .nic("eth0", name, format!("{subnet}.1/24"))
            .route(format!("default via {subnet}.254"))
    };
    let side = |router: Host, (name, subnet)| router.nic(name, name, format!("{subnet}.254/24"));
    Lab::new([
        host(west),
        host(east),
        [west, east].into_iter().fold(Host::new("router").router(), side),
    ])
}

fn holds(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|seen| seen == part)
}

/// The ranks that `ENDS` has a bit for swap the payload. All then fail with the label, which goes to their neighbours.
fn swap_secrets(world: Group) -> Result<()> {
    let ends = Vec::from_iter((0..world.size()).filter(|rank| parameter("ENDS") >> rank & 1 == 1));
    if ends.contains(&world.rank()) {
        let mut bytes = PAYLOAD.repeat(COPIES);
        world.subgroup(&ends)?.all_reduce(&mut bytes, Op::Max)?;
        assert!(bytes == PAYLOAD.repeat(COPIES));
    }
    let doomed = world.subgroup(&Vec::from_iter(0..world.size()))?;
    world.barrier()?;
    if world.rank() == 0 {
        doomed.abort(LABEL);
    }
    assert_mentions(doomed.barrier().unwrap_err(), &[LABEL]);
    // A goodbye would repeat the reason on the links. So a rank may be gone before another has finished this.
    let _ = world.barrier();
    std::process::exit(0)
}

/// Whether a capture on `host` holds the payload. It must never hold the label, or a host's name.
fn is_payload_seen(lab: &Lab, host: &str, job: Job) -> Option<bool> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let _capture = Daemon::capture(lab, host, file.path())?;
    job.run(swap_secrets);
    let has_seen_enough =
        || file.as_file().metadata().unwrap().len() as usize >= COPIES * PAYLOAD.len();
    wait_until("the capture has the job's data", has_seen_enough);
    let bytes = fs::read(file.path()).unwrap();
    assert!(
        ![LABEL, "west", "east"]
            .iter()
            .any(|text| holds(&bytes, &[&[text.len() as u8], text.as_bytes()].concat()))
    );
    assert!(!holds(&bytes, LABEL.as_bytes()));
    Some(holds(&bytes, PAYLOAD))
}

#[test]
fn a_router_sees_the_payload_only_between_private_addresses_or_if_the_user_says_so() {
    let (public, private) = (["203.0.113", "198.51.100"], ["10.1.0", "10.2.0"]);
    for (subnets, setting, expected) in [
        (public, "", false),
        ([public[0], private[1]], "", false),
        (public, "never", true),
        (private, "", true),
        (private, " Always ", false),
    ] {
        let Some(lab) = routed(subnets) else { return };
        let job = lab.job(&format!("{}.1", subnets[0]), &["west", "east"]);
        let job = job.env("RINGWAY_ENCRYPT", setting).env("ENDS", 0b11);
        let Some(seen) = is_payload_seen(&lab, "router", job) else { return };
        assert_eq!(seen, expected, "{subnets:?} with {setting:?}");
    }
}

#[test]
fn a_relay_sees_no_payload_if_any_hop_has_a_public_address() {
    for (far, expected) in [("203.0.113", false), ("10.2.0", true)] {
        let Some(lab) = Lab::new([
            Host::new("gateway").nic("eth0", "a", "10.1.0.9/24").nic(
                "eth1",
                "b",
                format!("{far}.9/24"),
            ),
            Host::new("west").nic("eth0", "a", "10.1.0.1/24"),
            Host::new("east").nic("eth0", "b", format!("{far}.1/24")),
        ]) else {
            return;
        };
        let job = lab.job("10.1.0.9", &["gateway", "west", "east"]).rank_env(
            2,
            "MASTER_ADDR",
            format!("{far}.9"),
        );
        let job = job.env("RINGWAY_ENCRYPT", "").env("ENDS", 0b110);
        let Some(seen) = is_payload_seen(&lab, "gateway", job) else { return };
        assert_eq!(seen, expected, "with {far}");
    }
}

#[test]
fn an_admission_shows_no_handle_on_a_plain_link() {
    let Some(lab) = routed(["10.1.0", "10.2.0"]) else { return };
    let file = tempfile::NamedTempFile::new().unwrap();
    let Some(_capture) = Daemon::capture(&lab, "router", file.path()) else { return };
    let exits = lab.job("10.1.0.1", &["west", "east"]).env("RINGWAY_ENCRYPT", "").run(|world| {
        let handle = world.endpoint()?.handle();
        println!("{handle}");
        let newcomer = (world.rank() == 1)
            .then(|| std::thread::spawn(|| Endpoint::open()?.join(handle, None)));
        wait_until("the newcomer waits", || world.waiting().unwrap() == 1);
        let grown = world.admit()?;
        newcomer.map(|thread| thread.join().unwrap()).transpose()?;
        assert_eq!(grown.newcomers, [2]);
        Ok(())
    });
    let bytes = fs::read(file.path()).unwrap();
    assert!(holds(&bytes, b"ringway\0"), "the capture is empty");
    for line in
        exits.iter().flat_map(|exit| exit.stdout.lines().find(|line| line.starts_with("ringway-")))
    {
        assert!(!holds(&bytes, &ringway_bootstrap::Handle::parse(line).unwrap().secret));
    }
}

#[test]
fn flipped_replayed_and_dropped_records_are_repaired_and_change_no_sum() {
    let Some(lab) = routed(["203.0.113", "198.51.100"]) else { return };
    let log = tempfile::NamedTempFile::new().unwrap();
    let Some(_proxy) = Daemon::tamper(&lab, "router", log.path()) else { return };
    let stream = Stream::start(lab.job("203.0.113.1", &["west", "east"]), 0..2, sums);
    let count = |log: &Path, kind| fs::read_to_string(log).unwrap().matches(kind).count();
    let is_enough =
        || ["flipped", "replayed", "dropped"].iter().all(|kind| count(log.path(), kind) >= 4);
    stream.wait_until("every kind of damage has been done", is_enough);
    stream.goes_on();
    assert!(stream.repairs() >= 12, "{:?}", stream.report(0));
    stream.finish();
}

#[test]
fn encrypted_links_stripe_drop_a_rail_and_take_it_back() {
    let Some(lab) = cluster(4, |host, n| {
        on_lan(host, n).rate(100).nic("eth1", "second", format!("10.1.0.{n}/24")).rate(100)
    }) else {
        return;
    };
    // With three sockets a rank polls them, and must still find what TLS has read ahead.
    let job = lab
        .job("10.0.0.1", &nodes(4))
        .env("RINGWAY_ENCRYPT", "always")
        .env("RINGWAY_ALGO", "direct");
    let stream = Stream::start(job, 0..4, sums);
    let report = stream.report(1);
    assert!(report.uses("eth0") && report.uses("eth1"), "{report:?}");
    assert!(report.rails.iter().all(|rail| rail.path.ends_with(", encrypted")), "{report:?}");
    let fault = lab.unplug("node1", "eth1");
    stream.wait_for(1, "the rail is dropped", |report| report.has_dropped("eth1"));
    stream.goes_on();
    fault.lift();
    stream.wait_for(1, "the rail is back", |report| report.all_up());
    let before = lab.traffic("node1", "eth1").sent;
    stream.wait_until("it carries data", || lab.traffic("node1", "eth1").sent > before + (1 << 20));
    stream.finish();
}

#[test]
fn ranks_must_agree_on_encryption_and_it_rules_verbs_out() {
    let job = || Job::new(2).env("RINGWAY_ENCRYPT", "always");
    for exit in fails(job().rank_env(1, "RINGWAY_ENCRYPT", "auto")) {
        exit.assert_error(
            ErrorKind::Mismatch,
            &["ranks differ on RINGWAY_ENCRYPT", "has always", "has auto"],
        );
    }
    for exit in fails(job().rank_env(0, "RINGWAY_ENCRYPT", "tls")) {
        exit.assert_error(ErrorKind::Config, &["RINGWAY_ENCRYPT=\"tls\"", "auto, always or never"]);
    }
    for exit in fails(job().env("RINGWAY_TRANSPORT", "verbs")) {
        exit.assert_error(ErrorKind::Config, &["RINGWAY_ENCRYPT=always rules verbs out"]);
    }
}
