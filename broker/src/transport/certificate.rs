//! The certificate that every port shows.
//!
//! One from files is replaced only by a whole pair that matches, so a renewal that is half written
//! or wrong leaves the old one serving. Without files the broker makes its own at the first
//! handshake. That one never leaves memory, and proves nothing about who the broker is.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rustls::{
    CipherSuite,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CertificateError {
    #[error("cannot read {path:?}: {cause}")]
    Unreadable { path: PathBuf, cause: String },
    #[error("{0:?} holds no certificate; give a PEM file with a line BEGIN CERTIFICATE")]
    NoCertificate(PathBuf),
    #[error("{0:?} holds no private key; give a PEM file with a key that has no passphrase")]
    NoKey(PathBuf),
    #[error(
        "the key in {key:?} cannot serve the first certificate in {chain:?} ({cause}); give the \
         certificate's own RSA, P-256, P-384 or Ed25519 key, and put the broker's certificate first"
    )]
    Unusable { chain: PathBuf, key: PathBuf, cause: String },
}

/// The default is the broker's own.
#[derive(Default)]
pub struct Certificate(Mutex<Option<Arc<CertifiedKey>>>);

impl std::fmt::Debug for Certificate {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Certificate").finish_non_exhaustive()
    }
}

impl Certificate {
    /// Reads two PEM files, and follows their changes. Call it within a tokio runtime.
    pub fn from_files(chain: &Path, key: &Path) -> Result<Arc<Self>, CertificateError> {
        let certificate = Arc::new(Self(Mutex::new(Some(load(chain, key)?.into()))));
        tokio::spawn(certificate.clone().follow(chain.into(), key.into()));
        Ok(certificate)
    }

    async fn follow(self: Arc<Self>, chain: PathBuf, key: PathBuf) {
        let (paths, mut reported) = (Arc::new((chain, key)), None);
        loop {
            tokio::time::sleep(RELOAD_INTERVAL).await;
            let paths = paths.clone();
            let loading = tokio::task::spawn_blocking(move || load(&paths.0, &paths.1));
            let Ok(loaded) = loading.await else { return };
            match loaded {
                Ok(new) => {
                    reported = None;
                    let new = Arc::new(new);
                    if self.0.lock().replace(new.clone()).is_none_or(|old| old.cert != new.cert) {
                        tracing::info!("new connections get the new TLS certificate");
                    }
                }
                Err(error) if reported.as_ref() == Some(&error) => {}
                Err(error) => {
                    tracing::warn!("keeping the old TLS certificate: {error}");
                    reported = Some(error);
                }
            }
        }
    }
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.lock().get_or_insert_with(|| self_signed().into()).clone())
    }
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, which docs/security.md states"
)]
pub(super) fn provider() -> CryptoProvider {
    let mut provider = rustls::crypto::ring::default_provider();
    // It takes 10 rounds for AES-256's 14, and is as strong as the key exchange.
    provider.cipher_suites.sort_by_key(|own| own.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    provider
}

fn self_signed() -> CertifiedKey {
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).expect("the name is valid");
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    CertifiedKey::from_der(vec![made.cert.into()], key, &provider()).expect("ring made the key")
}

fn load(chain: &Path, key: &Path) -> Result<CertifiedKey, CertificateError> {
    // What the PEM parser says of a file can quote it, so it is left out.
    let certificates = CertificateDer::pem_slice_iter(&read(chain)?)
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|certificates| !certificates.is_empty())
        .ok_or_else(|| CertificateError::NoCertificate(chain.into()))?;
    let private = PrivateKeyDer::from_pem_slice(&read(key)?)
        .map_err(|_| CertificateError::NoKey(key.into()))?;
    CertifiedKey::from_der(certificates, private, &provider()).map_err(|cause| {
        CertificateError::Unusable {
            chain: chain.into(),
            key: key.into(),
            cause: cause.to_string(),
        }
    })
}

fn read(path: &Path) -> Result<Vec<u8>, CertificateError> {
    let bytes = std::fs::read(path).map_err(|cause| CertificateError::Unreadable {
        path: path.into(),
        cause: cause.to_string(),
    })?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}
