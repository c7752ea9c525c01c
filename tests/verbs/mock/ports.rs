//! What providers grant, and what sites set.

use std::process::Command;

use ringway::ErrorKind;

use super::hosts::{Host, job, lacks_locked_memory, shown, sum_and_show};
use crate::common::assert_mentions;

#[test]
fn small_messages_cross_whatever_inline_size_a_provider_grants() {
    for providers in [["hfi1", "hfi1"], ["hns", "mlx5"], ["irdma", "hns"]] {
        let hosts = [1, 2].map(Host::new);
        hosts
            .iter()
            .zip(providers)
            .for_each(|(host, name)| _ = host.infiniband("hca0", 0).set("provider", name));
        let exits = job(&hosts.each_ref()).run(sum_and_show);
        assert_eq!(shown(&exits[0].stdout), ["hca0:1 LID 100 -> hca0:1 LID 200"]);
        assert_eq!(hosts[0].log("connect").len(), 1, "the link was repaired");
    }
}

#[test]
fn a_provider_that_grants_too_short_a_queue_is_refused_by_name() {
    let hosts = [1, 2].map(|number| Host::with_rails(number, [0]));
    hosts[1].adapter("mlx5_0").set("provider", "shallow");
    let exits = job(&hosts.each_ref()).start(sum_and_show).wait_for_all();
    exits[1].assert_error(
        ErrorKind::Config,
        &["mlx5_0 refused: it grants 16 posted receives, and 128"],
    );
}

#[test]
fn fast_roce_comes_before_slow_infiniband_and_has_the_ports_traffic_class() {
    let hosts = [1, 2].map(Host::new);
    for host in &hosts {
        host.infiniband("mlx5_0", 0).set("ports/1/rate", "100 Gb/sec (4X EDR)");
        host.roce("mlx5_1", 1)
            .set("tc/1/traffic_class", "Global tclass=106\ndst_ip=10.0.0.9/32,tclass=8");
    }
    let exits = job(&hosts.each_ref()).rank_env(1, "NCCL_IB_TC", "0x20").run(sum_and_show);
    assert_eq!(shown(&exits[0].stdout), ["mlx5_1:1 127.0.0.1 -> mlx5_1:1 127.0.0.1"]);
    assert_eq!(hosts.map(|host| host.log("connect").concat()[1].clone()), ["tc=106", "tc=32"]);
}

#[test]
fn limited_members_of_the_default_partition_use_their_tenants() {
    let hosts = [1, 2].map(|number| Host::with_rails(number, [0]));
    hosts[0].adapter("mlx5_0").set("ports/1/pkeys/0", "0x7fff").set("ports/1/pkeys/3", "0x8123");
    hosts[1].adapter("mlx5_0").set("ports/1/pkeys/0", "0x7fff").set("ports/1/pkeys/1", "0x8123");
    let start = |pkey| job(&hosts.each_ref()).env("NCCL_IB_PKEY", pkey).start(sum_and_show);
    assert_mentions(&start("").finish()[0].stdout, &["InfiniBand, MTU 4096, partition 0x8123"]);
    assert_eq!(
        hosts.each_ref().map(|host| host.log("connect").concat()[5].clone()),
        ["pkey=3", "pkey=1"]
    );
    start("0").wait(0).assert_error(ErrorKind::Network, &["no partition key in common"]);
}

#[test]
fn the_settings_in_nccls_file_reach_the_queue_pair_and_are_listed() {
    let hosts = [1, 2].map(Host::new);
    hosts.iter().for_each(|host| _ = (host.roce("mlx5_0", 0), host.roce("mlx5_1", 1)));
    let settings = "NCCL_IB_HCA=mlx5_1\nNCCL_IB_TC=0x6a\nNCCL_IB_SL=3\nNCCL_IB_TIMEOUT=22\nNCCL_IB_RETRY_CNT=7\n";
    let file = format!("{}/.nccl.conf", hosts[0].path());
    std::fs::write(&file, settings).unwrap();
    let job = job(&hosts.each_ref()).rank_env(0, "HOME", hosts[0].path()).rank_env(
        1,
        "NCCL_CONF_FILE",
        &file,
    );
    job.rank_env(1, "NCCL_IB_SL", 5).run(sum_and_show);
    let logs = hosts.each_ref().map(|host| host.log("connect").concat().join(" "));
    assert_eq!(logs, [3, 5].map(|sl| format!("mlx5_1 tc=106 sl={sl} timeout=22 retries=7 pkey=0")));
    assert_eq!(hosts[0].log("open"), [["mlx5_1"]], "an adapter that is left out is not opened");

    let mut command = Command::new(env!("CARGO_BIN_EXE_ringway"));
    command
        .arg("interfaces")
        .env("SYSFS_PATH", hosts[0].path().to_string())
        .env("NCCL_CONF_FILE", &file);
    let table =
        command.env("LD_LIBRARY_PATH", ringway_verbs_mock::folder()).output().unwrap().stdout;
    let parts = [
        "0000:18:00.0  unused: not named by NCCL_IB_HCA",
        &format!("NCCL_IB_HCA=mlx5_1 is set in {file}"),
    ];
    assert_mentions(String::from_utf8(table).unwrap(), &parts);
}

#[test]
fn a_rank_finds_its_own_gid_behind_those_of_other_pods() {
    let hosts = [1, 2].map(Host::new);
    for host in &hosts {
        let others = (0..150).fold(host.roce("mlx5_0", 0), |port, index| {
            port.gid(index, &format!("198.51.100.{index}"))
        });
        others.gid(150, "127.0.0.1");
    }
    let exits = job(&hosts.each_ref()).run(sum_and_show);
    assert_eq!(shown(&exits[0].stdout), ["mlx5_0:1 127.0.0.1 -> mlx5_0:1 127.0.0.1"]);
}

#[test]
fn a_rank_keeps_to_the_adapters_of_its_numa_node() {
    if lacks_locked_memory() {
        return;
    }
    let hosts = [1, 2].map(|number| Host::with_rails(number, 0..4));
    for (slot, cores) in
        ["4000-4055,4112-4167", "4000", "0-3999", "4000,0-3999"].into_iter().enumerate()
    {
        hosts[0].adapter(&format!("mlx5_{slot}")).set("device/local_cpulist", cores);
    }
    let exits = job(&hosts.each_ref()).run(sum_and_show);
    let expected =
        [2, 3].map(|slot| format!("mlx5_{slot}:1 LID 10{slot} -> mlx5_{slot}:1 LID 20{slot}"));
    assert_eq!(shown(&exits[0].stdout), expected);
}
