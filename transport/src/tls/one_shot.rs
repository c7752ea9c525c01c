//! Passing a secret in one request and one reply, which anybody may read.
//!
//! The request is a `ClientHello`. The reply is the server's flight of the handshake, followed by the secret as its
//! first data. Neither end learns who the other is.

use std::io::{self, Read, Write};

use rustls::Connection;

use super::config::{client, feed, server};

/// The end that asks for a secret.
pub struct SecretRequest(Box<Connection>);

impl SecretRequest {
    /// A new request, and its bytes.
    pub fn new() -> io::Result<(Self, Vec<u8>)> {
        let (mut session, mut bytes) = (client()?, Vec::new());
        session.write_tls(&mut bytes)?;
        Ok((Self(Box::new(session)), bytes))
    }

    /// The secret in `reply`.
    pub fn open<const N: usize>(mut self, reply: &[u8]) -> io::Result<[u8; N]> {
        let mut secret = [0; N];
        feed_all(&mut self.0, reply)?;
        let read = self.0.reader().read_exact(&mut secret);
        read.map(|()| secret).map_err(|_| ringway_base::codec::invalid("a reply with no key"))
    }
}

/// The reply to `request` that holds `secret`.
pub fn send_secret(request: &[u8], secret: &[u8]) -> io::Result<Vec<u8>> {
    let (mut session, mut reply) = (server()?, Vec::new());
    feed_all(&mut session, request)?;
    session.writer().write_all(secret)?;
    while session.wants_write() {
        session.write_tls(&mut reply)?;
    }
    Ok(reply)
}

fn feed_all(session: &mut Connection, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        feed(session, &mut bytes)?;
    }
    Ok(())
}
