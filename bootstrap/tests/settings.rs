//! Variables, durations, addresses and launchers, as people get them right and wrong.

use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ringway_base::{Fault, FaultKind};
use ringway_bootstrap::{Explicit, Launch, RendezvousAddress, Variables, detect, parse_duration};

fn variables(line: &str) -> Variables {
    Variables::from_pairs(line.split(' ').filter_map(|pair| pair.split_once('=')))
}

fn launch(line: &str) -> Result<Launch, Fault> {
    detect(&variables(line), &Explicit::default())
}

fn summary(launch: Launch) -> String {
    let place = launch.rendezvous.map(|place| place.to_string()).unwrap_or_default();
    format!("{}/{} {place} {}", launch.rank, launch.size, launch.job_label).trim().into()
}

#[test]
fn values_are_read_as_people_type_them() {
    for typed in ["a,b", " a,b\r", "\"a,b\"", "' a,b, ',\r\n", "a,b,"] {
        assert_eq!(Variables::from_pairs([("X", typed)]).text("X"), Ok(Some("a,b".into())));
    }
    for typed in ["", " \r", "''", "\"\","] {
        assert_eq!(Variables::from_pairs([("X", typed)]).text("X"), Ok(None));
    }
    let fault = variables("X=a\x1bb").parse("X", "a number", |_| None::<u8>).unwrap_err();
    assert_eq!(fault.text, "X=\"a\\u{1b}b\" is not valid\n  it accepts a number");
}

#[test]
fn an_unknown_setting_gets_the_nearest_name() {
    let variables = variables("RINGWAY_TIMOUT=1 RINGWAY_ALGO=ring RINGWAY_UNSET= PATH=/bin");
    assert_eq!(
        variables.unknown(&["RINGWAY_ALGO", "RINGWAY_INIT_TIMEOUT", "RINGWAY_TIMEOUT"]),
        ["RINGWAY_TIMOUT is not a setting, and is ignored; the nearest is RINGWAY_TIMEOUT"]
    );
}

#[test]
fn durations() {
    let good = [("30", 30_000), ("1.5", 1_500), ("30s", 30_000), ("5M", 300_000), ("500MS", 500)];
    let more = [("1h 30m", 5_400_000), ("1h30m", 5_400_000), ("0.1s", 100), ("2 min", 120_000)];
    for (text, millis) in good.into_iter().chain(more) {
        assert_eq!(parse_duration(text), Some(Some(Duration::from_millis(millis))), "{text}");
    }
    assert_eq!(parse_duration("None"), Some(None));
    for text in ["", "0", "0s", "-1", "-1s", "s", ".", "1.2.3", "inf", "nan", "1e3", "1h 30", "5x"]
    {
        assert_eq!(parse_duration(text), None, "{text}");
    }
    for text in ["9".repeat(400), "18446744073709551615s 1000000000ns".into()] {
        assert!(Instant::now().checked_add(parse_duration(&text).unwrap().unwrap() * 9).is_some());
    }
}

#[test]
fn addresses() {
    for (text, loopback) in [
        ("tcp://node-1.ib:29500", false),
        ("tcp://10.0.0.1:1", false),
        ("tcp://[fe80::1%eth0]:1", false),
        ("tcp://localhost.example:1", false),
        ("tcp://LocalHost:1", true),
        ("tcp://127.0.1.1:1", true),
        ("tcp://[::1]:65535", true),
        ("tcp://[::ffff:127.0.0.1]:1", true),
    ] {
        let place = RendezvousAddress::parse(text).expect(text);
        assert_eq!((place.to_string().as_str(), place.is_loopback()), (text, loopback));
    }
    assert_eq!(RendezvousAddress::parse("TCP://a:7/").unwrap().port(), Some(7));
    for rest in ["a", ":1", "a:0", "a:65536", "::1:1", "[a]:1", "[::1:1", "a b:1", "10.0.0.256:1"] {
        assert!(RendezvousAddress::parse(&format!("tcp://{rest}")).is_none(), "{rest}");
    }
    assert!(
        RendezvousAddress::parse("a:1").is_none()
            && RendezvousAddress::parse("udp://a:1").is_none()
    );
}

#[test]
fn sound_launches() {
    let job = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=::1 MASTER_PORT=7";
    for (line, expected) in [
        ("".into(), "0/1"),
        ("RANK=0 WORLD_SIZE=1 MASTER_ADDR=a".into(), "0/1"),
        (format!("{job} TORCHELASTIC_RUN_ID=none"), "1/4 tcp://[::1]:7"),
        (format!("{job} TORCHELASTIC_RUN_ID=run9"), "1/4 tcp://[::1]:7 run9"),
        (format!("{job} MASTER_PORT=bad RINGWAY_RENDEZVOUS=tcp://b:8"), "1/4 tcp://b:8"),
    ] {
        assert_eq!(summary(launch(&line).unwrap()), expected);
    }
}

#[test]
fn the_builder_wins_and_is_checked_too() {
    let variables = variables("RANK=bad RINGWAY_RENDEZVOUS=bad");
    let with = |pair| {
        let rendezvous = RendezvousAddress::parse("tcp://a:1");
        detect(&variables, &Explicit { rank_and_size: Some(pair), rendezvous, job: None })
    };
    assert_eq!(summary(with((2, 3)).unwrap()), "2/3 tcp://a:1");
    for pair in [(3, 3), (0, 0), (1 << 32, 2), (0, (1 << 32) + 2)] {
        assert_eq!(with(pair).unwrap_err().kind, FaultKind::Config);
    }
}

#[test]
fn unsound_launches_name_the_cause() {
    for (line, cause) in [
        ("RANK=0", "RANK is set, but WORLD_SIZE is not"),
        ("RANK= WORLD_SIZE=2", "WORLD_SIZE is set, but RANK is not"),
        ("RANK=-1 WORLD_SIZE=2", "RANK=\"-1\" is not valid"),
        ("RANK=2 WORLD_SIZE=2", "RANK is 2, outside the world"),
        ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE is 0"),
        ("RANK=0 WORLD_SIZE=16385", "from 1 to 16384"),
        ("RANK=0 WORLD_SIZE=2", "no rendezvous"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a", "MASTER_PORT is not"),
        ("RANK=0 WORLD_SIZE=2 MASTER_PORT=1", "MASTER_ADDR is not"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a:1 MASTER_PORT=1", "MASTER_ADDR=\"a:1\" is not valid"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=0", "MASTER_PORT=\"0\" is not valid"),
        ("RINGWAY_RENDEZVOUS=a:1", "it accepts tcp://HOST:PORT"),
    ] {
        let fault = launch(line).unwrap_err();
        assert!(fault.kind == FaultKind::Config && fault.text.contains(cause), "{line}: {fault}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 2_000,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_duration_is_positive_and_usable(text in "([0-9.]{1,25} ?[smhyé-]{0,2}){0,3}") {
        if let Some(Some(duration)) = parse_duration(&text) {
            prop_assert!(!duration.is_zero() && Instant::now().checked_add(duration).is_some());
        }
    }

    #[test]
    fn an_address_is_shown_as_it_parses(text in r"tcp://[\[\]a1:.%é]{0,6}:[0-9]{0,5}") {
        if let Some(shown) = RendezvousAddress::parse(&text).map(|place| place.to_string()) {
            prop_assert_eq!(RendezvousAddress::parse(&shown).map(|place| place.to_string()), Some(shown));
        }
    }

    #[test]
    fn any_environment_gives_a_sound_launch_or_a_printable_error(
        values in prop::array::uniform4("[0-3]|[\"' ,0-9]{0,4}|(?s).{0,6}"),
    ) {
        let names = ["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"];
        let variables = Variables::from_pairs(names.into_iter().zip(values.iter().map(|v| &**v)));
        match detect(&variables, &Explicit::default()) {
            Ok(Launch { rank, size, rendezvous, .. }) => {
                prop_assert!(rank < size && (size == 1 || rendezvous.is_some()));
            }
            Err(fault) => prop_assert!(fault.text.chars().all(|c| c == '\n' || !c.is_control())),
        }
    }
}
