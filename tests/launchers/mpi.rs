//! Open MPI's mpirun, and MPICH's mpiexec.

use crate::common::assert_mentions;
use crate::rank::{Listens, assert_missed, assert_one_job};
use crate::sandbox::{self, run, split_the_named_network, start};

const MPIRUN: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none";
const MPIEXEC_ON_BOTH: &str = "mpiexec.mpich -launcher rsh -launcher-exec $HOME/on -hosts h1,h2";

#[test]
fn open_mpi_on_one_host_needs_no_settings() {
    sandbox::with(&["mpirun.openmpi"], || {
        let jobs = [2, 3].map(|size| (size, start(&format!("{MPIRUN} -n {size} $ONE_RANK"))));
        for (size, job) in jobs {
            assert_one_job(&job.succeed(), size, Listens::Loopback);
        }
    });
}

#[test]
fn open_mpi_across_hosts_asks_for_an_address() {
    sandbox::with(&["mpirun.openmpi"], || {
        let mpirun = format!("{MPIRUN} --mca plm_rsh_agent $HOME/on --host h1:2,h2:2 -n 4");
        let output = start(&format!("{mpirun} $ONE_RANK")).fail();
        assert_mentions(output, &["4 ranks, but no rendezvous", "-x MASTER_ADDR="]);
        assert_one_job(&run(&format!("{mpirun} -x MASTER_ADDR=h1 $ONE_RANK")), 4, Listens::Network);
        split_the_named_network();
        assert_one_job(
            &run(&format!("{mpirun} -x MASTER_ADDR=node1 $ONE_RANK")),
            4,
            Listens::Network,
        );
    });
}

#[test]
fn mpich_needs_no_settings() {
    sandbox::with(&["mpiexec.mpich"], || {
        assert_one_job(&run("mpiexec.mpich -n 3 $ONE_RANK"), 3, Listens::Loopback);
        assert_one_job(&run(&format!("{MPIEXEC_ON_BOTH} -n 4 $ONE_RANK")), 4, Listens::Network);
    });
}

#[test]
fn mpich_names_a_rank_that_never_comes() {
    sandbox::with(&["mpiexec.mpich"], || {
        let jobs = [0, 2].map(|rank| {
            let settings = format!("RINGWAY_INIT_TIMEOUT=5 TEST_ABSENT=PMI_RANK={rank}");
            (rank, start(&format!("{settings} {MPIEXEC_ON_BOTH} -n 3 $ONE_RANK")))
        });
        for (rank, job) in jobs {
            assert_missed(&job.succeed(), rank, 2);
        }
    });
}

#[test]
fn an_address_does_without_pmi() {
    sandbox::with(&["mpiexec.mpich"], || {
        let job = "mpiexec.mpich -n 2 env PMI_FD=1 $ONE_RANK";
        assert_mentions(start(job).fail(), &["cannot use PMI_FD=1", "set MASTER_ADDR"]);
        assert_one_job(
            &run(&format!("MASTER_ADDR=h1 MASTER_PORT=7000 {job}")),
            2,
            Listens::Loopback,
        );
    });
}
