//! Selection, on tables like those of real hosts.

use ipnet::IpNet;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ringway_base::Fault;

use super::selector::{Dialect, Selector};
use super::*;

const OURS: &str = "RINGWAY_IFNAME";
const GLOO: &str = "GLOO_SOCKET_IFNAME";
const NCCL: &str = "NCCL_SOCKET_IFNAME";

fn address(label: &str, cidr: &str, mbps: u32) -> Address {
    let (net, nic) = (cidr.parse::<IpNet>().unwrap(), label.split(':').next().unwrap());
    let (ip, prefix, class) = (net.addr(), net.prefix_len(), Class::of(nic, net.addr()));
    let endpoint = Endpoint {
        nic: nic.into(),
        ip,
        prefix,
        mbps,
        mtu: 1500,
        class,
        preference: 0,
        tie: Default::default(),
        is_tunnel: false,
    };
    let unused = ip.is_loopback().then_some(Unused::Loopback);
    Address { endpoint, label: label.into(), fleeting: false, unused }
}

fn compute_node() -> Vec<Address> {
    vec![
        address("lo", "127.0.0.1/8", 0),
        address("usb0", "169.254.3.1/24", 0),
        address("docker0", "172.17.0.1/16", 10_000),
        address("eth1", "10.1.0.7/16", 1000),
        address("eth10", "10.10.0.7/16", 1000),
        Address { unused: Some(Unused::NoCarrier), ..address("eth2", "10.2.0.7/16", 0) },
        Address { unused: Some(Unused::Subordinate), ..address("eno1", "fe80::b/64", 25_000) },
        address("bond0", "fe80::b/64", 50_000),
        address("bond0", "fd00::7/64", 50_000),
        address("ib0:1", "10.14.0.7/16", 100_000),
        address("ib0", "10.13.0.7/16", 100_000),
    ]
}

fn policy(pairs: &[(&str, &str)]) -> Result<Policy, Fault> {
    Policy::read(None, |name| Ok(pairs.iter().find(|pair| pair.0 == name).map(|p| p.1.into())))
}

fn labels(selection: &Selection) -> String {
    let used = selection.addresses.iter().filter(|address| address.unused.is_none());
    used.map(|address| &*address.label).collect::<Vec<_>>().join(" ")
}

fn select(pairs: &[(&str, &str)]) -> Selection {
    policy(pairs).unwrap().select(compute_node(), false)
}

#[test]
fn with_no_setting_the_fastest_is_first_and_decoys_last() {
    assert_eq!(labels(&select(&[])), "ib0 ib0:1 bond0 eth1 eth10 docker0 usb0");
    let bare = Policy::default().select(vec![address("lo", "127.0.0.1/8", 0)], false);
    assert_eq!(bare.check("node7"), Ok(()));
}

#[test]
fn a_list_selects_and_orders() {
    for (list, expected) in [
        ("eth1,ib0", "eth1 ib0 ib0:1"),
        (" eth9, 'eth1'  usb0", "eth1 usb0"),
        ("ib0:1,ib0", "ib0:1 ib0"),
        ("ib0,^ib0:1", "ib0"),
        ("eth?,i*", "eth1 ib0 ib0:1"),
        ("10.10.9.9/16,[fd00::7]", "eth10 bond0"),
        ("10.13.*", "ib0"),
        ("fe80::b%bond0", "bond0"),
        ("bond0,fe80::/10", "bond0 bond0"),
        ("^docker0,usb0,ib*", "bond0 eth1 eth10"),
        ("^ docker0, ^usb0,^ib*", "bond0 eth1 eth10"),
        ("^eth1,eth*", "eth10"),
        ("^eth1,^eth2,eth*", "eth10"),
        ("^10.0.0.0/13,10.0.0.0/8", "ib0 ib0:1 eth10"),
        ("^10.0.0.0/8,*", "bond0 docker0 usb0"),
        ("eth1,lo", "eth1"),
    ] {
        let selection = select(&[(OURS, list), (GLOO, "=not[read")]);
        assert_eq!(labels(&selection), expected, "{list}");
        assert!(selection.check("node7").is_ok() && !selection.loopback_only, "{list}");
    }
    assert_eq!(select(&[(OURS, "eth9,eth1")]).endpoints()[0].preference, 1);
}

#[test]
fn loopback_may_be_asked_for() {
    let mut host = compute_node();
    host.push(address("lo", "10.255.0.7/32", 0));
    for list in ["lo", "127.0.0.1", "::1", "127.0.0.0/8", "eth9,127.0.0.1"] {
        let selection = policy(&[(OURS, list)]).unwrap().select(host.clone(), false);
        assert!(selection.loopback_only && selection.endpoints().is_empty(), "{list}");
        assert_eq!(selection.check("node7"), Ok(()));
    }
}

#[test]
fn a_list_that_gives_nothing_shows_what_the_host_has() {
    for list in ["eth9", "eth", "ETH1", "eth2", "^*", "l?", "192.0.2.0/24"] {
        assert!(select(&[(OURS, list)]).check("node7").is_err(), "{list}");
    }
    // Gloo takes the address of an interface that has no carrier.
    assert_eq!(labels(&select(&[(GLOO, "eth2")])), "eth2");
    let text = select(&[(OURS, "eth2")]).check("node7").unwrap_err().text;
    for part in [
        "RINGWAY_IFNAME=\"eth2\" matches no usable address on node7",
        "eth2 10.2.0.7/16: the interface has no carrier",
        "ib0:1 10.14.0.7/16: not named by RINGWAY_IFNAME",
    ] {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
fn a_loopback_job_forgives_only_an_inherited_list() {
    let check = |pair, host: &[Address]| {
        let selection = policy(&[pair]).unwrap().select(host.into(), true);
        assert_eq!(selection.endpoints(), []);
        selection.check("node7").is_ok()
    };
    let host = compute_node();
    assert!(check((GLOO, "eth9"), &host) && check((OURS, "eth1"), &host));
    assert!(check((OURS, "^docker0"), &host[..1]));
    assert!(!check((OURS, "eth9"), &host));
}

#[test]
fn gloos_variable_takes_nccls_syntax_too() {
    for (list, expected) in [
        ("eth1", "eth1"),
        ("eth", "eth1 eth10"),
        ("=eth,ib0:1", "ib0:1"),
        ("^docker,usb,lo,ib", "bond0 eth1 eth10"),
        ("^=eth1,ib,usb0,docker0", "ib0 ib0:1 bond0 eth10"),
    ] {
        assert_eq!(labels(&select(&[(GLOO, list)])), expected, "{list}");
    }
    let host = vec![address("eth10", "10.10.0.7/16", 0)];
    assert_eq!(policy(&[(GLOO, "eth1")]).unwrap().select(host, false).endpoints(), []);
}

#[test]
fn nccls_variable_only_orders() {
    let all = labels(&select(&[]));
    for (list, expected) in [
        ("eth1:0,bond", "eth1 eth10 bond0 ib0 ib0:1 docker0 usb0"),
        ("=eth1", "eth1 ib0 ib0:1 bond0 eth10 docker0 usb0"),
        ("^ib,lo", "bond0 eth1 eth10 docker0 usb0 ib0 ib0:1"),
        ("eth9", &all),
        ("lo", &all),
        ("^^[", &all),
    ] {
        assert_eq!(labels(&select(&[(NCCL, list)])), expected, "{list}");
    }
    assert_eq!(labels(&select(&[(OURS, "eth*,bond0"), (NCCL, "bond,eth10")])), "eth10 eth1 bond0");
}

#[test]
fn a_malformed_list_names_its_source() {
    let bad = "^ ^^a eth0,^ , 10.0.0.256 10.0.0 10.0.0.0/33 10.0.0.1:80 fd00:::1 eth[01] a;b \x1b";
    for list in bad.split(' ') {
        for name in [OURS, GLOO] {
            let text = policy(&[(name, list)]).expect_err(list).text;
            assert!(text.starts_with(name) && text.contains("accepts") && !text.contains('\x1b'));
        }
    }
    assert!(policy(&[(OURS, "=eth0")]).is_err());
    assert!(Policy::read(Some(""), |_| Ok(None)).unwrap_err().text.contains("builder"));
}

#[test]
fn a_kubernetes_nodes_pods_do_not_crowd_it() {
    let pod = |n| address(&format!("cali{n:x}"), "fe80::ecee:eeff:feee:eeee/64", 10_000);
    let service = |n| address("kube-ipvs0", &format!("10.96.0.{n}/32"), 0);
    let mut host: Vec<_> = (0..400).map(pod).collect();
    host.push(address("ens5", "10.0.3.7/20", 0));
    assert_eq!(labels(&Policy::default().select(host.clone(), false)), "ens5");
    let missing = policy(&[(OURS, "eth0")]).unwrap().select(host.clone(), false);
    let text = missing.check("node7").unwrap_err().text;
    assert!(text.contains("ens5") && text.len() < Fault::MAX_TEXT_BYTES / 2, "{text}");

    host.splice(0..0, (1..200).map(service));
    let endpoints = Policy::default().select(host, false).endpoints();
    assert_eq!((endpoints.len(), &*endpoints[0].nic), (MAX_ENDPOINTS, "ens5"));
}

#[test]
fn a_nic_with_many_addresses_leaves_room_for_the_others() {
    let mut host: Vec<_> =
        (1..99).map(|n| address("eth0", &format!("10.0.0.{n}/24"), 10_000)).collect();
    host.push(address("eth1", "10.1.0.7/24", 1000));
    let endpoints = Policy::default().select(host.clone(), false).endpoints();
    assert_eq!((endpoints.len(), &*endpoints[MAX_ENDPOINTS - 1].nic), (MAX_ENDPOINTS, "eth1"));
    assert_eq!(policy(&[(OURS, "10.0.0.98")]).unwrap().select(host, false).endpoints().len(), 1);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn any_text_is_refused_or_selects_soundly(
        text in r"(eth|ib0|lo|10\.|fe80::|[0-9,^=*?:/% \[\]]|\PC){0,8}",
        name in prop::sample::select(&[OURS, GLOO, NCCL][..]),
    ) {
        let Ok(policy) = policy(&[(name, &text)]) else {
            prop_assert_ne!(name, NCCL);
            return Ok(());
        };
        let selection = policy.select(compute_node(), false);
        let endpoints = selection.endpoints();
        prop_assert_eq!(selection.addresses.len(), compute_node().len());
        prop_assert!(endpoints.is_sorted_by_key(|endpoint| endpoint.preference));
        prop_assert!(endpoints.iter().all(|e| !["lo", "eth2", "eno1"].contains(&&*e.nic)));
        let excused = selection.loopback_only || selection.check("node7").is_err();
        prop_assert_eq!(endpoints.is_empty(), excused);
    }

    #[test]
    fn spacing_and_one_leading_caret_change_nothing(
        names in prop::collection::vec("[a-z]{2,5}[0-9](:[0-9])?|10\\.[0-9]\\.0\\.0/16", 1..6),
        gap in " ?, ?| |,,",
    ) {
        let parse = |text: String| Selector::parse(&text, Dialect::Ringway).unwrap();
        prop_assert_eq!(parse(names.join(&gap)), parse(names.join(",")));
        let each = format!("^{}", names.join(",^"));
        prop_assert_eq!(parse(format!("^{}", names.join(&gap))), parse(each));
    }
}
