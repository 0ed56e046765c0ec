//! TLS and credentials. A secret is shown by no `Debug`, and leaves this machine only under TLS.

use std::net::IpAddr;

use base64::{Engine as _, engine::general_purpose::STANDARD};
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{self, Certificate, ClientTlsConfig, Endpoint},
};

use crate::{Error, Result};

/// A socket that adds the client's credentials to each call.
pub(crate) type Wire = InterceptedService<transport::Channel, Credentials>;

/// A client's user and secret, if it has any.
#[derive(Clone, Debug, Default)]
pub(crate) struct Credentials(Option<AsciiMetadataValue>);

impl Credentials {
    pub fn new(user: &str, secret: &str) -> Self {
        let header = format!("Basic {}", STANDARD.encode(format!("{user}:{secret}")));
        let mut header = AsciiMetadataValue::try_from(header).expect("Base64 is ASCII");
        header.set_sensitive(true);
        Self(Some(header))
    }
}

impl Interceptor for Credentials {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Security {
    pub credentials: Credentials,
    pub authority: Option<Certificate>,
    pub plaintext_credentials: bool,
}

impl Security {
    /// Reads one address.
    pub fn endpoint(&self, address: &str) -> Result<Endpoint> {
        let address = address.trim();
        if let Some((_, host)) = address.rsplit_once('@') {
            return Err(Error::InvalidAddress(format!("...@{host}")));
        }
        let unnamed = if self.authority.is_some() { "https" } else { "http" };
        let (scheme, bare) = address.split_once("://").unwrap_or((unnamed, address));
        let endpoint = Endpoint::from_shared(format!("{scheme}://{bare}"))
            .ok()
            .filter(|endpoint| endpoint.uri().port().is_some() && endpoint.uri().path() == "/")
            .filter(|_| matches!(scheme, "http" | "https"))
            .ok_or_else(|| Error::InvalidAddress(address.into()))?;
        let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        if scheme == "https" {
            return self.with_tls(endpoint, host);
        }
        let is_local = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        if self.credentials.0.is_some() && !is_local && !self.plaintext_credentials {
            return Err(Error::Tls(format!(
                "the secret would cross the network unencrypted; connect to https://{bare}"
            )));
        }
        Ok(endpoint)
    }

    fn with_tls(&self, endpoint: Endpoint, host: String) -> Result<Endpoint> {
        let tls = ClientTlsConfig::new().domain_name(host);
        let tls = match &self.authority {
            Some(authority) => tls.ca_certificate(authority.clone()),
            None => tls.with_native_roots(),
        };
        endpoint.tls_config(tls).map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            Error::Tls(format!("TLS cannot be set up ({cause}); give the CA's certificate as PEM"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_needs_a_host_and_a_port() {
        let endpoint = |address| Security::default().endpoint(address);
        for good in ["localhost:8081", " 127.0.0.1:1 ", "http://broker:80", "[::1]:8081"] {
            assert!(endpoint(good).is_ok(), "{good}");
        }
        for bad in ["", "localhost", "localhost:port", "a b:1", "ftp://broker:1", "a:1/path"] {
            assert_eq!(endpoint(bad).unwrap_err(), Error::InvalidAddress(bad.into()));
        }
    }

    #[test]
    fn a_secret_stays_off_plaintext_networks_and_out_of_debug_output_and_errors() {
        let credentials = Credentials::new("ada", "open sesame");
        let mut security = Security { credentials, ..Security::default() };
        assert!(!format!("{security:?}").contains(&STANDARD.encode("ada:open sesame")));
        for local in ["localhost:1", "127.0.0.9:1", "http://[::1]:1"] {
            assert!(security.endpoint(local).is_ok(), "{local}");
        }
        for remote in ["broker:1", "http://192.0.2.1:1", "localhost.example:1"] {
            assert!(matches!(security.endpoint(remote), Err(Error::Tls(_))), "{remote}");
        }
        let error = security.endpoint("https://ada:sesame@broker:1").unwrap_err();
        assert!(!format!("{error} {error:?}").contains("sesame"));
        security.plaintext_credentials = true;
        assert!(security.endpoint("broker:1").is_ok());
    }
}
