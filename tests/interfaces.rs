//! `ringway interfaces` and the settings that it shows, against the kernel, in namespaces of our own.

#![cfg(feature = "cli")]

use std::io::Write;
use std::process::Command;

/// An interface with an alias, a free-form label and a deprecated address; and one with no carrier.
const HOST: &str = "
    ip link set lo up
    ip link add eth0 mtu 9000 type veth peer name far0
    ip link add eth1 type veth peer name far1
    ip addr add 10.1.0.7/24 dev eth0
    ip addr add 10.2.0.7/24 dev eth0 label eth0:1
    ip addr add 10.3.0.7/24 dev eth0 label eth0vip
    ip addr add fd00::8/64 dev eth0 nodad
    ip addr add fd00::7/64 dev eth0 nodad preferred_lft 0
    ip addr add 10.4.0.7/24 dev eth1
    for interface in eth1 eth0 far0; do ip link set $interface up; done
    pair() {
        export WORLD_SIZE=2 MASTER_ADDR=$1 MASTER_PORT=29500 RINGWAY_INIT_TIMEOUT=60
        RANK=1 \"$0\" bench -e 8 & RANK=0 \"$0\" bench -e 8 || true
        wait $!
    }
";

struct Outcome {
    code: Option<i32>,
    /// With single spaces between the columns.
    rows: Vec<String>,
    stderr: String,
}

/// Runs `script`, in which `$0` is the command, on [`HOST`]. `None` if there are no namespaces.
fn on_host(script: &str) -> Option<Outcome> {
    let run = |script: &str| {
        Command::new("unshare")
            .args(["--user", "--map-root-user", "--net", "--mount", "sh", "-ec", script])
            .arg(env!("CARGO_BIN_EXE_ringway"))
            .env_clear()
            .env("PATH", std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin")
            .output()
    };
    if !run("ip link add type veth").is_ok_and(|probe| probe.status.success()) {
        let why = "this test needs user namespaces, `unshare`, `ip` and veth interfaces";
        assert!(std::env::var_os("CI").is_none(), "{why}");
        // Unlike `eprintln`, this is not captured.
        let _ = writeln!(std::io::stderr(), "SKIPPED: {why}");
        return None;
    }
    let output = run(&format!("{HOST}\n{script}")).unwrap();
    let squeeze = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    Some(Outcome {
        code: output.status.code(),
        rows: String::from_utf8(output.stdout).unwrap().lines().map(squeeze).collect(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    })
}

impl Outcome {
    /// Asserts the exit code, and that each of `parts` is in a row or on stderr.
    #[track_caller]
    fn assert(&self, code: i32, parts: &[&str]) {
        let all = format!("{}\n{}", self.rows.join("\n"), self.stderr);
        assert_eq!(self.code, Some(code), "{all}");
        for part in parts {
            assert!(all.contains(part), "{part:?} is missing from:\n{all}");
        }
    }
}

#[test]
fn the_table_is_right_though_sysfs_is_another_namespaces() {
    let Some(outcome) = on_host("$0 interfaces") else { return };
    let rows = [
        "ORDER CARD ADDRESS SPEED MTU STATUS",
        "1 eth0 10.1.0.7/24 - 9000 used",
        "2 eth0:1 10.2.0.7/24 - 9000 used",
        "3 eth0 (eth0vip) 10.3.0.7/24 - 9000 used",
        "4 eth0 fd00::8/64 - 9000 used",
        "5 eth0 fd00::7/64 - 9000 used",
        "- eth1 10.4.0.7/24 - 1500 unused: the interface has no carrier",
        "- lo 127.0.0.1/8 - 65536 loopback",
    ];
    outcome.assert(0, &rows);
}

#[test]
fn an_interface_that_may_carry_nothing_is_not_called_used() {
    let script = "
        ip link set far1 up
        ip addr add 10.1.0.8/24 dev eth1
        ip link add docker0 up type veth peer name container
        ip link set container up
        ip addr add 172.17.0.1/16 dev docker0
        ip link add overlay up type vxlan id 7 dstport 4789 dev eth0
        ip addr add 10.8.0.7/24 dev overlay
        for filter in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 >$filter; done
        $0 interfaces
        echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter
        $0 interfaces";
    let Some(outcome) = on_host(script) else { return };
    let shared =
        "eth1 10.1.0.8/24 - 1500 unproven: it shares a subnet with eth0, and carries data only";
    outcome.assert(
        0,
        &[&format!("{shared} if it is on a switch"), &format!("{shared} once rp_filter")],
    );
    let rows =
        ["eth0 10.1.0.7/24 - 9000 used", "172.17.0.1/16 - 1500 spare", "10.8.0.7/24 - 8950 spare"];
    outcome.assert(0, &rows);
}

#[test]
fn the_variables_order_and_exclude() {
    let script = "RINGWAY_IFNAME='fd00::7,eth*,^eth0:1' RINGWAY_IFNAMES=x $0 interfaces";
    let Some(outcome) = on_host(script) else { return };
    let rows = ["1 eth0 fd00::7/64", "2 eth0 10.1.0.7/24", "excluded by RINGWAY_IFNAME"];
    outcome.assert(0, &rows);
    outcome.assert(0, &["RINGWAY_IFNAMES is not a setting"]);
    let local = on_host("MASTER_ADDR=localhost MASTER_PORT=29500 $0 interfaces").unwrap();
    local.assert(0, &["eth0 10.1.0.7/24 - 9000 unused: the job stays on loopback"]);
}

#[test]
fn bridges_peers_new_addresses_and_odd_names_are_told_as_they_are() {
    let script = r#"
        odd=$(printf 'a\033[2J')
        ip link add "$odd" type veth peer name far2
        ip addr add 10.5.0.7/24 dev "$odd"
        ip link add fabric type bridge
        ip link set far0 master fabric
        ip addr add fe80::5/64 dev far0 nodad
        ip addr add 10.6.0.7 peer 10.6.0.8 dev eth0
        echo 100 > /proc/sys/net/ipv6/conf/eth0/dad_transmits
        ip addr add fd00::9/64 dev eth0
        $0 interfaces"#;
    let Some(outcome) = on_host(script) else { return };
    let rows = [
        r"a\u{1b}[2J 10.5.0.7/24 - 1500 unused: the interface is down",
        "fe80::5/64 - 1500 unused: the interface is part of a bond or bridge",
        "eth0 10.6.0.7/32 - 9000 used",
        "fd00::9/64 - 9000 unused: the kernel is still checking",
    ];
    outcome.assert(0, &rows);
}

#[test]
fn a_list_that_matches_nothing_still_gives_the_table() {
    let Some(outcome) = on_host("GLOO_SOCKET_IFNAME=eth9 $0 interfaces") else { return };
    outcome.assert(1, &["unused: not named by GLOO", "GLOO_SOCKET_IFNAME=\"eth9\" matches no"]);
}

#[test]
fn a_bad_variable_is_an_error() {
    for name in ["RINGWAY_IFNAME", "GLOO_SOCKET_IFNAME", "RINGWAY_PORTS", "RINGWAY_ADVERTISE"] {
        let Some(outcome) = on_host(&format!("{name}=10.0.0.256 $0 interfaces")) else { return };
        outcome.assert(1, &[name, "10.0.0.256", "accepts"]);
        assert!(outcome.rows.is_empty());
    }
}

#[test]
fn ranks_listen_on_every_kind_of_address() {
    let script = "ip addr add 10.1.0.7/32 dev lo; export RINGWAY_PORTS=29500-29502; pair 10.1.0.7";
    let Some(outcome) = on_host(script) else { return };
    outcome.assert(0, &[]);
}

#[test]
fn a_rank_waits_for_its_only_address_to_be_checked() {
    let script = "ip addr add fd00::9/64 dev eth0; export RINGWAY_IFNAME=fd00::9; pair 10.1.0.7";
    let Some(outcome) = on_host(script) else { return };
    outcome.assert(0, &[]);
}

#[test]
fn a_loopback_job_minds_only_our_own_variable() {
    let Some(outcome) = on_host("export GLOO_SOCKET_IFNAME=eth9; pair localhost") else { return };
    outcome.assert(0, &[]);
    let outcome = on_host("export RINGWAY_IFNAME=eth9; pair localhost").unwrap();
    outcome.assert(1, &["RINGWAY_IFNAME=\"eth9\" matches no usable address", "eth0:1 10.2.0.7/24"]);
}

#[test]
#[cfg(feature = "cuda")]
fn gpus_are_listed_or_their_absence_is_explained() {
    let mock = format!("LD_LIBRARY_PATH='{}'", ringway_cuda_mock::folder().display());
    let list = |variables: &str| on_host(&format!("{variables} \"$0\" interfaces"));
    let Some(outcome) = list(&format!("{mock} CUDA_VISIBLE_DEVICES=1")) else { return };
    outcome.assert(0, &["GPU NAME MEMORY", "0 Example GPU 1 16384 MiB 0000:11:00.0 GPU-d1d1"]);
    list(&format!("{mock} CUDA_VISIBLE_DEVICES="))
        .unwrap()
        .assert(0, &["no GPU: ", "no CUDA-capable device"]);
    list("CUDA_VISIBLE_DEVICES=").unwrap().assert(0, &["no GPU: "]);
}

#[test]
fn the_binary_starts_without_libibverbs() {
    let mut loader = std::process::Command::new(env!("CARGO_BIN_EXE_ringway"));
    let needed = loader.env("LD_TRACE_LOADED_OBJECTS", "1").output().unwrap().stdout;
    let needed = String::from_utf8(needed).unwrap();
    assert!(needed.contains("libc.so"), "{needed}");
    assert_eq!(needed.contains("libibverbs"), cfg!(feature = "rdma-sys"), "{needed}");
}
