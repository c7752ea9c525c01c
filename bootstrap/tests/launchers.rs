//! What each launcher's environment means, alone and nested in another's.

use ringway_base::{Fault, FaultKind};
use ringway_bootstrap::{Explicit, Launch, RendezvousAddress, Variables, detect};

const BATCH: &str = "SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_NTASKS=4";
const STEP: &str = "SLURM_JOB_ID=77 SLURM_STEP_ID=2 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 \
                    SLURM_STEP_NODELIST=n[08-09]";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 PMIX_NAMESPACE=ns \
                        PMIX_SERVER_TMPDIR=/t PMIX_RANK=2";
const HYDRA: &str = "PMI_RANK=1 PMI_SIZE=4 PMI_FD=6 MPI_LOCALNRANKS=2";
const BY_HAND: &str = "RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=7";
const TORCHRUN: &str = "RANK=5 WORLD_SIZE=8 MASTER_ADDR=a MASTER_PORT=7 TORCHELASTIC_RUN_ID=none \
                        TORCHELASTIC_USE_AGENT_STORE=True";

/// Later values replace earlier ones.
fn launch(parts: &[&str]) -> Result<Launch, Fault> {
    let pairs = parts.iter().flat_map(|part| part.split(' ')).filter_map(|w| w.split_once('='));
    detect(&Variables::from_pairs(pairs), &Explicit::default())
}

fn port(parts: &[&str]) -> u16 {
    launch(parts).unwrap().rendezvous.unwrap().port().unwrap()
}

#[track_caller]
fn assert_means(parts: &[&str], expected: &str) {
    let Launch { rank, size, rendezvous, job_label, one_host, .. } = launch(parts).unwrap();
    let place = rendezvous.map(|place| place.to_string()).unwrap_or_default();
    let hosts = if one_host { "one host" } else { "" };
    let found = format!("{rank}/{size} {place} [{job_label}] {hosts}");
    assert_eq!(found.split_whitespace().collect::<Vec<_>>().join(" "), expected);
}

#[test]
fn slurm() {
    let port = port(&[STEP]);
    assert_means(&[BATCH], "0/1 []");
    assert_means(&[BATCH, "SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=4"], "0/1 []");
    for (more, place) in [
        ("", format!("tcp://n08:{port}")),
        ("MASTER_ADDR=a", format!("tcp://a:{port}")),
        ("MASTER_PORT=7", "tcp://n08:7".into()),
        ("SLURM_STEP_NODELIST=[ MASTER_ADDR=a MASTER_PORT=7", "tcp://a:7".into()),
        ("MASTER_ADDR=a MASTER_PORT=7 RINGWAY_RENDEZVOUS=file:///d", "file:///d".into()),
        ("PMI_RANK=1 PMI_SIZE=4 PMI_FD=6", "the launcher's PMI_FD (6)".into()),
        ("PMI_RANK=1 PMI_SIZE=4", format!("tcp://n08:{port}")),
        ("PMIX_RANK=1", format!("tcp://n08:{port}")),
    ] {
        assert_means(&[STEP, more], &format!("1/4 {place} [slurm 77.2]"));
    }
    let one_node = "SLURM_STEP_NODELIST=n08";
    assert_means(&[STEP, one_node], &format!("1/4 tcp://127.0.0.1:{port} [slurm 77.2] one host"));
    assert_means(&[STEP, one_node, "RINGWAY_RENDEZVOUS=tcp://b:8"], "1/4 tcp://b:8 [slurm 77.2]");
}

#[test]
fn rank_0_is_sought_on_every_host_that_may_hold_it() {
    let components = "SLURM_HET_SIZE=3 SLURM_JOB_NODELIST_HET_GROUP_0=z[1-4] \
                      SLURM_JOB_NODELIST_HET_GROUP_1=m[1-2] SLURM_JOB_NODELIST_PACK_GROUP_2=a[1-2]";
    for (hosts, more, expected) in [
        ("a[1-20],m1,z[3-4]", components, "z3 m1 a1"),
        ("a[1-20],m2", components, "m2 a1"),
        ("a[1-20]", components, "a1"),
        ("a[1-20]", "", "a1"),
        ("a[1-3]", "SLURMD_NODENAME=a2", "a1 127.0.0.1 a3"),
        ("a[1-3]", "MASTER_ADDR=b", "b"),
    ] {
        let launch = launch(&[STEP, &format!("SLURM_STEP_NODELIST={hosts}"), more]).unwrap();
        let Some(RendezvousAddress::Tcp { host, .. }) = launch.rendezvous else { panic!() };
        assert_eq!([vec![host], launch.fallbacks.other_hosts].concat().join(" "), expected);
    }
    let large = launch(&[STEP, "SLURM_STEP_NODELIST=n[1-999999] SLURM_DISTRIBUTION=arbitrary"]);
    assert_eq!(large.unwrap().fallbacks.other_hosts.len(), 15);
}

#[test]
fn only_a_job_with_an_id_that_spans_hosts_uses_the_home_folder() {
    for (parts, expected) in [
        ([STEP, ""], true),
        ([BATCH, BY_HAND], true),
        ([OPEN_MPI, "MASTER_ADDR=a"], true),
        ([BY_HAND, ""], false),
        ([BATCH, TORCHRUN], false),
        ([STEP, "HOME=relative"], false),
        ([STEP, "MASTER_ADDR=localhost"], false),
        ([STEP, "SLURM_STEP_NODELIST=n08 MASTER_ADDR=n08"], false),
        ([STEP, "RINGWAY_RENDEZVOUS=file:///d"], false),
    ] {
        let home = launch(&["HOME=/h", parts[0], parts[1]]).unwrap().fallbacks.home;
        assert_eq!(home.is_some(), expected, "{parts:?}");
    }
}

#[test]
fn only_a_pod_whose_ranks_may_be_elsewhere_leaves_loopback() {
    for (more, expected) in [
        ("", true),
        ("LOCAL_WORLD_SIZE=1", true),
        ("LOCAL_WORLD_SIZE=2", false),
        ("KUBERNETES_SERVICE_HOST=", false),
        ("RINGWAY_RENDEZVOUS=tcp://localhost:7", false),
    ] {
        let launch = launch(&[BY_HAND, "MASTER_ADDR=localhost KUBERNETES_SERVICE_HOST=k", more]);
        assert_eq!(launch.unwrap().fallbacks.may_leave_loopback, expected, "{more}");
    }
}

#[test]
fn the_steps_of_a_job_get_ports_of_their_own_that_the_kernel_does_not_draw() {
    let ports = (0..9_000).map(|step| port(&[STEP, &format!("SLURM_STEP_ID={step}")]));
    let ports: std::collections::BTreeSet<_> = ports.collect();
    assert!(ports.into_iter().eq(20_000..29_000));
    assert_ne!(port(&[STEP]), port(&[STEP, "SLURM_JOB_ID=78"]));
}

#[test]
fn the_innermost_launcher_gives_rank_size_and_label() {
    let outer = [STEP, "SLURM_STEP_NODELIST=n08"].join(" ");
    assert_means(&[&outer, HYDRA], "1/4 the launcher's PMI_FD (6) []");
    assert_means(&[HYDRA, "MPI_LOCALNRANKS=4"], "1/4 the launcher's PMI_FD (6) [] one host");
    assert_means(&[&outer, HYDRA, OPEN_MPI, "MASTER_ADDR=a MASTER_PORT=7"], "2/3 tcp://a:7 [ns]");
    assert_means(&[OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE=3"], "2/3 file:///t [ns] one host");
    assert_means(&[&outer, HYDRA, OPEN_MPI, TORCHRUN], "5/8 torchrun's store (tcp://a:7) []");
}

#[test]
fn torchruns_store_is_at_its_own_address_only() {
    let agent = "5/8 torchrun's store (tcp://a:7) []";
    assert_means(&[TORCHRUN, "RINGWAY_RENDEZVOUS=tcp://a:7"], agent);
    assert_means(&[TORCHRUN, "LOCAL_WORLD_SIZE=8"], &format!("{agent} one host"));
    assert_means(&[TORCHRUN, "RINGWAY_RENDEZVOUS=tcp://a:8"], "5/8 tcp://a:8 []");
    assert_means(&[TORCHRUN, "TORCHELASTIC_USE_AGENT_STORE=False"], "5/8 tcp://a:7 []");
}

#[test]
fn what_is_missing_is_named_and_never_makes_a_job_of_one() {
    for (parts, cause) in [
        ([STEP, "SLURM_STEP_NUM_TASKS="], "SLURM_PROCID is set, but SLURM_STEP_NUM_TASKS is not"),
        ([STEP, "SLURM_STEP_NODELIST=a[1-"], "SLURM_STEP_NODELIST=\"a[1-\" is not valid"),
        ([STEP, "SLURM_STEP_NODELIST="], "srun --mpi=pmi2"),
        ([STEP, "PMI_RANK=0"], "PMI_RANK is set, but PMI_SIZE is not"),
        ([OPEN_MPI, "OMPI_COMM_WORLD_RANK="], "but OMPI_COMM_WORLD_RANK is not"),
        ([OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE=2"], "-x MASTER_ADDR="),
        ([HYDRA, "PMI_FD="], "-genv MASTER_ADDR"),
        ([HYDRA, "PMI_FD=-1"], "PMI_FD=\"-1\" is not valid"),
        ([BATCH, "PMI_ID=1"], "RANK=$PMI_ID"),
        ([BATCH, "PMIX_RANK=1"], "RANK=$PMIX_RANK"),
        ([STEP, "RINGWAY_RENDEZVOUS=file://"], "or file://DIR"),
    ] {
        let fault = launch(&parts).unwrap_err();
        assert!(fault.kind == FaultKind::Config && fault.text.contains(cause), "{fault}");
    }
}

#[test]
fn a_job_with_no_label_has_the_ids_that_all_its_ranks_share() {
    let cases: [(&str, &[&str]); 12] = [
        ("", &[]),
        ("SLURM_JOB_ID=7", &["Slurm job 7"]),
        (
            "SLURM_JOB_ID=7 SLURM_STEP_ID=3 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4",
            &["Slurm job 7", "Slurm step 7.3"],
        ),
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=3 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", &["Slurm job 7"]),
        ("SLURM_JOB_ID=7 SLURM_HET_SIZE=2", &[]),
        ("SLURM_JOB_ID=7 SLURM_ARRAY_TASK_ID=1 SLURM_ARRAY_TASK_COUNT=4", &[]),
        ("SLURM_JOB_ID=7 SLURM_ARRAY_TASK_ID=1 SLURM_ARRAY_TASK_COUNT=50", &["Slurm job 7"]),
        ("SLURM_JOB_ID=7 TORCHELASTIC_RUN_ID=elastic", &[]),
        ("SLURM_JOB_ID=7 RINGWAY_JOB=mine", &[]),
        ("PBS_JOBID=7.head LSB_JOBID=8 LSB_JOBINDEX=0", &["PBS job 7.head", "LSF job 8"]),
        ("JOB_ID=7 AWS_BATCH_JOB_ID=abc#1 AWS_BATCH_JOB_NODE_INDEX=1", &["AWS Batch job abc"]),
        ("JOB_ID=7 SGE_JOB_SPOOL_DIR=/spool SGE_TASK_ID=undefined", &["Grid Engine job 7"]),
    ];
    for (more, expected) in cases {
        let found = launch(&["RANK=1 WORLD_SIZE=4 MASTER_ADDR=node1 MASTER_PORT=1", more])
            .unwrap()
            .scheduler_ids;
        assert_eq!(
            Vec::from_iter(found.iter().map(|(kind, id)| format!("{kind} {id}"))),
            expected,
            "{more}"
        );
    }
}
