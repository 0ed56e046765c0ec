//! Secrets at the command line. They come from files or the environment, never from arguments,
//! which every user of a machine can list.

use std::{
    fs::File,
    io::{Read, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use apogee_broker::{engine::access::check_secret, transport::CertificateError};
use apogee_client::proto::Secret;
use ring::rand::SystemRandom;

const FILE_BYTES_MAX: u64 = 4096;

/// 160 random bits, in hexadecimal, which needs quoting nowhere.
pub fn make() -> Secret {
    let random = ring::rand::generate::<[u8; 20]>(&SystemRandom::new());
    let bytes = random.expect("the system has a source of randomness").expose();
    Secret { text: bytes.iter().map(|byte| format!("{byte:02x}")).collect() }
}

pub fn read(path: &Path) -> Result<Secret> {
    let unreadable = || format!("cannot read a secret from {path:?}");
    let file = File::open(path).with_context(unreadable)?;
    ensure!(!is_public(&file)?, "anyone on this machine can use {path:?}; run `chmod 600` on it");
    let mut bytes = Vec::new();
    file.take(FILE_BYTES_MAX).read_to_end(&mut bytes).with_context(unreadable)?;
    let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.with_context(|| format!("{path:?} is not UTF-8; save it as that"))?;
    let secret = Secret { text: text.trim_start_matches('\u{feff}').trim().into() };
    check_secret(&secret).with_context(unreadable)?;
    Ok(secret)
}

/// Reads `path`, or writes a new secret there if it does not exist. True if it is new.
pub fn read_or_make(path: &Path) -> Result<(Secret, bool)> {
    if path.exists() {
        return Ok((read(path)?, false));
    }
    let secret = make();
    let write = || {
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        file.write_all(format!("{}\n", secret.text).as_bytes())?;
        file.sync_all()?;
        File::open(std::path::absolute(path)?.parent().unwrap_or(path))?.sync_all()
    };
    write().with_context(|| format!("cannot write a new secret to {path:?}"))?;
    Ok((secret, true))
}

/// Reads the certificate of an authority, as PEM.
pub fn read_authority(path: &Path) -> Result<String> {
    let pem =
        std::fs::read(path).with_context(|| format!("cannot read a certificate from {path:?}"))?;
    let (pem, ..) = encoding_rs::UTF_8.decode(&pem);
    ensure!(pem.contains("BEGIN CERTIFICATE"), CertificateError::NoCertificate(path.into()));
    Ok(pem.into())
}

/// Whether users other than its owner and its group can read or change a file.
pub fn is_public(file: &File) -> std::io::Result<bool> {
    let metadata = file.metadata()?;
    Ok(metadata.is_file() && metadata.permissions().mode() & 0o006 != 0)
}
