//! Keeps other sites' pages away from the broker, which a visitor's browser may reach on loopback.
//!
//! A page can aim a request at the broker, but the browser then names the page in `Origin`. It can
//! also point its own host name at the broker's address, but that name then stands in `Host`. So a
//! request must name a host that no stranger controls, and must come from that same origin.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, Uri, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};

use crate::engine::limits::abridged;

/// The console loads nothing from elsewhere, runs no inline code, and cannot turn text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(&str, &str); 5] = [
    ("content-security-policy", POLICY),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
];

pub async fn check(State(hosts): State<Arc<[String]>>, request: Request, next: Next) -> Response {
    let mut response = match admit(&hosts, request.headers()) {
        Ok(()) => next.run(request).await,
        Err(reason) => (StatusCode::FORBIDDEN, reason + "\n").into_response(),
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

fn admit(hosts: &[String], headers: &HeaderMap) -> Result<(), String> {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let listed = |name: &str| hosts.iter().any(|own| own.eq_ignore_ascii_case(name));

    let host = text(header::HOST.as_str()).and_then(|host| host.parse::<Authority>().ok());
    let host = host.ok_or("the request has no valid Host header; send one")?;
    let name = name_of(&host);
    if !(name.parse::<IpAddr>().is_ok() || name.eq_ignore_ascii_case("localhost") || listed(name)) {
        let name = abridged(name);
        return Err(format!(
            "this broker does not answer to the name {name:?}; use its IP address, or start it \
             with --http-host {name} if the name is yours"
        ));
    }
    if let Some(origin) = text(header::ORIGIN.as_str()) {
        // A proxy may rewrite `Host`, so a listed name will do by itself.
        let own = origin.parse::<Uri>().ok().filter(|origin| origin.scheme().is_some());
        let own = own.as_ref().and_then(Uri::authority);
        if !own.is_some_and(|own| *own == host || listed(name_of(own))) {
            return Err(format!(
                "a page from {:?} may not use this broker; open the console at the broker's own \
                 address, or name your proxy with --http-host",
                abridged(origin)
            ));
        }
    }
    // Images and scripts are fetched with no `Origin`. Only a link may lead here from elsewhere.
    let foreign = matches!(text("sec-fetch-site"), Some("cross-site" | "same-site"));
    if foreign && text("sec-fetch-dest") != Some("document") {
        return Err("another site's page may not load this; open it in a tab of its own".into());
    }
    Ok(())
}

fn name_of(authority: &Authority) -> &str {
    authority.host().trim_matches(['[', ']']).trim_end_matches('.')
}
