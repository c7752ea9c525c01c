//! The settings that narrow a host's ports.

use super::tables::{best, infiniband, roce};
use crate::verbs::filter::Tuning;
use crate::verbs::{Filter, Partition, Port};

fn filter(variables: &[(&str, &str)]) -> Filter {
    let read =
        |name: &str| Ok(variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned()));
    Filter::read(None, read).unwrap()
}

fn filtered(variables: &[(&str, &str)], mut ports: Vec<Port>) -> Vec<Port> {
    ports.iter_mut().for_each(|port| filter(variables).apply(port, None));
    ports
}

#[test]
fn lists_select_as_their_owners_mean_them() {
    let cases = [
        ("RINGWAY_HCA", "mlx5_1", "mlx5_1:1 mlx5_1:2"),
        ("RINGWAY_HCA", " mlx5_*, ^mlx5_1:2 ,", "mlx5_0:1 mlx5_1:1 mlx5_10:1"),
        ("RINGWAY_HCA", "^mlx5_0,mlx5_1", "mlx5_10:1"),
        ("NCCL_IB_HCA", "mlx5_1", "mlx5_1:1 mlx5_1:2 mlx5_10:1"),
        ("NCCL_IB_HCA", "=mlx5_0:1,mlx5_1:1", "mlx5_0:1 mlx5_1:1"),
        ("NCCL_IB_HCA", "^=mlx5_1,mlx5_0", "mlx5_10:1"),
        ("NCCL_IB_HCA", "mlx5:one", "mlx5_0:1 mlx5_1:1 mlx5_1:2 mlx5_10:1"),
    ];
    for (name, value, expected) in cases {
        let mut ports: Vec<_> =
            ["mlx5_0", "mlx5_1", "mlx5_1", "mlx5_10"].map(|name| infiniband(name, 1)).into();
        ports[2].number = 2;
        let used =
            filtered(&[(name, value)], ports).into_iter().filter(|port| port.unused.is_none());
        assert_eq!(
            used.map(|port| port.name()).collect::<Vec<_>>().join(" "),
            expected,
            "{name}={value}"
        );
    }
    for bad in ["mlx5_0:x", "mlx5_0:0", ":1", "mlx5_0:1:256", "a:1:2:3", "^", ","] {
        let fault = Filter::read(Some(bad), |_| Ok(None)).unwrap_err();
        assert!(fault.text.contains("it accepts a list of DEVICE"), "{bad}");
    }
}

#[test]
fn a_gid_index_and_an_order_of_preference_are_obeyed() {
    let host = || vec![infiniband("mlx5_0", 1), roce("mlx5_1", &["10.0.0.1", "fd00::1"])];
    let choice = |variables: &[_]| {
        let ports = filtered(variables, host());
        let route = best(&ports, &ports);
        (route.near.device, route.near.gid_index)
    };
    assert_eq!(choice(&[("NCCL_IB_GID_INDEX", "5")]), ("mlx5_0".into(), 0), "it is for RoCE only");
    assert_eq!(
        choice(&[("NCCL_IB_GID_INDEX", "5"), ("NCCL_IB_HCA", "mlx5_1")]),
        ("mlx5_1".into(), 5)
    );
    assert_eq!(
        choice(&[("NCCL_IB_GID_INDEX", "-1"), ("NCCL_IB_HCA", "mlx5_1")]),
        ("mlx5_1".into(), 3)
    );
    assert_eq!(
        choice(&[("RINGWAY_HCA", "mlx5_1:1:2,mlx5_0"), ("NCCL_IB_GID_INDEX", "5")]),
        ("mlx5_1".into(), 2)
    );
}

#[test]
fn named_interfaces_hold_roce_and_not_infiniband() {
    let mut ports =
        [infiniband("mlx5_0", 1), roce("mlx5_1", &["10.0.0.1"]), roce("mlx5_2", &["10.1.0.1"])];
    let admitted = [("ens1".to_owned(), "10.1.0.1".parse().unwrap())];
    ports.iter_mut().for_each(|port| Filter::default().apply(port, Some(&admitted)));
    let reasons = ports.each_ref().map(|port| port.unused.as_deref());
    assert_eq!(reasons, [None, Some("RINGWAY_IFNAME allows none of its GIDs"), None]);
    assert_eq!(best(&ports[2..], &ports[2..]).near.gid_index, 3);
}

#[test]
fn numbers_are_read_as_nccl_reads_them() {
    let cases = [
        ("106", Some(106)),
        ("0x6A", Some(106)),
        ("0152", Some(106)),
        ("+106;", Some(106)),
        ("0", Some(0)),
    ];
    for (text, expected) in cases.into_iter().chain([("-1", None), ("256", None), ("auto", None)]) {
        assert_eq!(filter(&[("NCCL_IB_TC", text)]).tuning.traffic_class, expected, "{text}");
    }
    let Tuning { ack_timeout, retries, .. } =
        filter(&[("NCCL_IB_TIMEOUT", "32"), ("NCCL_IB_RETRY_CNT", "13")]).tuning;
    assert_eq!((ack_timeout, retries), (Some(0), Some(7)));
}

#[test]
fn a_partition_is_named_by_its_index_and_only_on_infiniband() {
    let mut host =
        vec![infiniband("mlx5_0", 1), infiniband("mlx5_1", 2), roce("mlx5_2", &["10.0.0.1"])];
    host[0].partitions.push(Partition { index: 1, key: 0x8005 });
    let ports = filtered(&[("NCCL_IB_PKEY", "1")], host);
    assert_eq!(best(&ports, &ports).near.partition.key, 0x8005);
    let reasons = Vec::from_iter(ports.iter().map(|port| port.unused.as_deref()));
    assert_eq!(reasons, [None, Some("NCCL_IB_PKEY is an index, and it has no key at 1"), None]);
}
