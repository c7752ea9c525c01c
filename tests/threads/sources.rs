//! The errors behind ringway's.

use std::error::Error;
use std::io;
use std::sync::Arc;

use ringway::ErrorKind;

use crate::common::threads::config;

#[test]
fn an_error_of_the_system_or_of_a_store_is_the_source() {
    struct Locked;
    impl ringway::Store for Locked {
        fn set(&self, _: &str, _: &[u8]) -> io::Result<()> {
            Err(io::ErrorKind::PermissionDenied.into())
        }
        fn get(&self, _: &str, _: std::time::Duration) -> io::Result<Option<Vec<u8>>> {
            Ok(None)
        }
        fn add(&self, _: &str, _: i64) -> io::Result<i64> {
            Ok(0)
        }
    }
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, rank) =
        (taken.local_addr().unwrap().port(), || config().rank(0, 2).interfaces("lo"));
    for (error, kind, source) in [
        (
            config().interfaces("lo").ports(port..=port).open().unwrap_err(),
            ErrorKind::System,
            io::ErrorKind::AddrInUse,
        ),
        (
            rank().rendezvous("file:///dev/null/x").build().unwrap_err(),
            ErrorKind::System,
            io::ErrorKind::NotADirectory,
        ),
        (
            rank().store(Arc::new(Locked)).build().unwrap_err(),
            ErrorKind::Network,
            io::ErrorKind::PermissionDenied,
        ),
    ] {
        let found = error
            .source()
            .and_then(|source| source.downcast_ref::<io::Error>())
            .map(io::Error::kind);
        assert_eq!((error.kind(), found), (kind, Some(source)), "{error}");
    }
}
