//! A real Slurm, whose nodes node1 and node2 are the hosts h1 and h2. Node names do not resolve
//! until a test makes them.

use std::fs;

use crate::common::assert_mentions;
use crate::rank::{Listens, assert_missed, assert_one_job};
use crate::sandbox::{self, ADDRESS_FOLDER, run, split_the_named_network, start};

const CONFIGURATION: &str = "
ClusterName=test
SlurmctldHost=h1(10.9.0.1)
SlurmUser=root
AuthInfo=socket=/run/home/munge.socket
StateSaveLocation=/run/home/state
SlurmdSpoolDir=/run/home/spool-%n
SlurmctldPidFile=/run/home/slurmctld.pid
SlurmdPidFile=/run/home/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
NodeName=node[1-2] NodeHostname=h[1-2] NodeAddr=10.9.0.[1-2] CPUs=8
PartitionName=all Nodes=ALL Default=YES
";

#[test]
fn srun_needs_no_settings() {
    with_slurm(&[], || {
        start_slurm();
        assert_one_job(&run("srun -N 1 -n 3 $ONE_RANK"), 3, Listens::Loopback);
        resolve_node_names();
        let jobs = [3, 4].map(|size| (size, start(&format!("srun -N 2 -n {size} $ONE_RANK"))));
        for (size, job) in jobs {
            assert_one_job(&job.succeed(), size, Listens::Network);
        }
    });
}

#[test]
fn srun_works_where_names_are_unknown_or_lead_to_a_split_network() {
    with_slurm(&[], || {
        start_slurm();
        let works = |settings| {
            assert_one_job(
                &run(&format!("{settings} srun -N 2 -n 4 $ONE_RANK")),
                4,
                Listens::Network,
            );
            assert!(!fs::exists(ADDRESS_FOLDER).unwrap());
        };
        works("");
        split_the_named_network();
        works("");
        works("MASTER_ADDR=node1 MASTER_PORT=7000");
        let doctor = format!("srun -N 2 -n 2 {} doctor", env!("CARGO_BIN_EXE_ringway"));
        // The doctor exits with an error, since it finds the split.
        assert_mentions(
            start(&doctor).fail(),
            &["All 2 hosts reach each other over eth0", "eth1 joins no two"],
        );
        assert!(!fs::exists(ADDRESS_FOLDER).unwrap());
    });
}

#[test]
fn rank_0_need_not_be_on_the_first_host_even_with_no_home() {
    with_slurm(&[], || {
        start_slurm();
        resolve_node_names();
        let rank = "env -u HOME $ONE_RANK";
        for job in [
            format!("srun -w node2 -n 2 {rank} : -w node1 -n 1 {rank}"),
            format!("salloc -w node2 -n 2 : -w node1 -n 1 srun --het-group=0,1 {rank}"),
            format!(
                "salloc -N 2 --ntasks-per-node 2 srun -w node2 -n 2 {rank} : -w node1 -n 1 {rank}"
            ),
            format!("srun --distribution=arbitrary -w node2,node1,node2 -n 3 {rank}"),
        ] {
            assert_one_job(&run(&job), 3, Listens::Network);
        }
    });
}

#[test]
fn srun_with_pmi_needs_no_names_either() {
    with_slurm(&[], || {
        start_slurm();
        assert_one_job(&run("srun --mpi=pmi2 -N 1 -n 3 $ONE_RANK"), 3, Listens::Loopback);
        assert_one_job(&run("srun --mpi=pmi2 -N 2 -n 4 $ONE_RANK"), 4, Listens::Network);
        let jobs = [(0, "0"), (2, "2 (on node2)")].map(|(rank, name)| {
            let settings = format!("RINGWAY_INIT_TIMEOUT=5 TEST_ABSENT=PMI_RANK={rank}");
            (name, start(&format!("{settings} srun --mpi=pmi2 -N 2 -n 3 $ONE_RANK")))
        });
        for (name, job) in jobs {
            assert_missed(&job.succeed(), name, 2);
        }
    });
}

#[test]
fn two_jobs_on_one_port_never_mix() {
    with_slurm(&[], || {
        start_slurm();
        // Between them they have just the ranks that one job needs.
        let without = |rank| {
            let settings =
                format!("MASTER_ADDR=h1 MASTER_PORT=7000 TEST_ABSENT=SLURM_PROCID={rank}");
            start(&format!("{settings} srun -N 2 -n 2 $ONE_RANK"))
        };
        let _waiting = without(1);
        assert_mentions(without(0).succeed(), &["Mismatch: ", "slurm 1.0", "slurm 2.0"]);
    });
}

#[test]
fn a_batch_script_is_no_rank_but_its_steps_are() {
    with_slurm(&[], || {
        start_slurm();
        resolve_node_names();
        let script = "#!/bin/sh -e\n$ONE_RANK 2>alone\nsrun $ONE_RANK 2>step\n";
        fs::write("job.sh", script).unwrap();
        run("sbatch --wait -N 2 -n 4 job.sh");
        assert_one_job(&run("cat alone"), 1, Listens::Loopback);
        assert_one_job(&run("cat step"), 4, Listens::Network);
    });
}

#[test]
fn torchrun_under_srun_has_the_last_word() {
    with_slurm(&["torchrun"], || {
        start_slurm();
        let torchrun = "torchrun --nnodes 2 --nproc-per-node 2 --node-rank $SLURM_PROCID \
                        --master-addr h1 --no-python $ONE_RANK";
        assert_one_job(&run(&format!("srun -N 2 -n 2 sh -c '{torchrun}'")), 4, Listens::Network);
    });
}

fn with_slurm(more: &[&str], test: fn()) {
    if !nix::unistd::geteuid().is_root() {
        return sandbox::skip("root, for Slurm to call setgroups in a user namespace");
    }
    let tools = ["munged", "mungekey", "slurmctld", "slurmd", "srun", "sbatch", "salloc"];
    sandbox::with(&[&tools, more].concat(), test);
}

fn start_slurm() {
    // Only this test's mount namespace sees it there.
    run("mkdir state etc && mount --bind etc /etc/slurm");
    fs::write("etc/slurm.conf", CONFIGURATION).unwrap();
    run("mungekey --keyfile munge.key && munged --force --key-file $HOME/munge.key \
         --socket $HOME/munge.socket --pid-file $HOME/munge.pid --log-file $HOME/munge.log \
         --seed-file $HOME/munge.seed");
    start("slurmctld -D").wait_for("Running as primary controller");
    let nodes = [1, 2].map(|n| start(&format!("./on h{n} slurmd -D -vv -N node{n}")));
    for node in nodes {
        node.wait_for("_handle_node_reg_resp");
    }
}

fn resolve_node_names() {
    run("printf '10.9.0.1 node1\\n10.9.0.2 node2\\n' >>hosts");
}
