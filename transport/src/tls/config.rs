//! Starting sessions: P-256 and AES-128-GCM, a raw public key that each process makes for itself, and no resumption.
//!
//! Start-up makes many connections, and a handshake with X25519 and Ed25519 takes *ring* over half as long again.

use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, OnceLock};

use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair};
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, ring as provider};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    ClientConfig, ClientConnection, Connection, DigitallySignedStruct, Error, ServerConfig,
    ServerConnection, SignatureScheme,
};

pub(super) fn client() -> io::Result<Connection> {
    static CONFIG: OnceLock<Arc<ClientConfig>> = OnceLock::new();
    let name = ServerName::from(std::net::IpAddr::from(Ipv4Addr::UNSPECIFIED));
    let session =
        cached(&CONFIG, client_config).and_then(|config| ClientConnection::new(config, name));
    session.map(Connection::from).map_err(io::Error::other)
}

pub(super) fn server() -> io::Result<Connection> {
    static CONFIG: OnceLock<Arc<ServerConfig>> = OnceLock::new();
    let session = cached(&CONFIG, server_config).and_then(ServerConnection::new);
    session.map(Connection::from).map_err(io::Error::other)
}

/// Gives `session` some of the peer's `bytes`, takes them off the front, and returns how much plaintext it then has.
pub(super) fn feed(session: &mut Connection, bytes: &mut &[u8]) -> io::Result<usize> {
    if session.read_tls(bytes)? == 0 {
        // The peer has sent `close_notify`.
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let state = session.process_new_packets().map_err(|error| {
        io::Error::new(io::ErrorKind::InvalidData, format!("a bad TLS record: {error}"))
    })?;
    Ok(state.plaintext_bytes_to_read())
}

fn cached<T>(cell: &OnceLock<Arc<T>>, make: fn() -> Result<T, Error>) -> Result<Arc<T>, Error> {
    if let Some(known) = cell.get() {
        return Ok(Arc::clone(known));
    }
    let made = Arc::new(make()?);
    Ok(Arc::clone(cell.get_or_init(|| made)))
}

#[allow(
    deprecated,
    reason = "it lacks post-quantum key exchange, for which the other provider builds a large C library"
)]
fn algorithms() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        cipher_suites: vec![provider::cipher_suite::TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![provider::kx_group::SECP256R1],
        ..provider::default_provider()
    })
}

fn client_config() -> Result<ClientConfig, Error> {
    let builder =
        ClientConfig::builder_with_provider(algorithms()).with_protocol_versions(&[&TLS13])?;
    let mut config = builder
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyKey))
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    Ok(config)
}

fn server_config() -> Result<ServerConfig, Error> {
    let pair = EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, &SystemRandom::new())
        .map_err(|_| Error::FailedToGetRandomBytes)?;
    let key = provider::sign::any_ecdsa_type(&PrivatePkcs8KeyDer::from(pair.as_ref()).into())?;
    let public = key.public_key().map(|public| CertificateDer::from(public.to_vec()));
    let key = Arc::new(CertifiedKey::new(Vec::from_iter(public), key));
    let builder =
        ServerConfig::builder_with_provider(algorithms()).with_protocol_versions(&[&TLS13])?;
    let mut config = builder
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
    config.session_storage = Arc::new(NoServerSessionStorage {});
    (config.send_tls13_tickets, config.send_half_rtt_data) = (0, true);
    Ok(config)
}

/// Accepts any server. Its signature is not checked either, because an impostor would sign with a key of its own.
#[derive(Debug)]
struct AnyKey;

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ECDSA_NISTP256_SHA256]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
