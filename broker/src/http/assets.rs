//! The console's files, built into the binary as they stand in `broker/console/`.

use axum::{Router, http::header::CONTENT_TYPE, routing::get};

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[$((concat!("/", $name), include_str!(concat!("../../console/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = files![
    "index.html",
    "icon.svg",
    "layout.css",
    "controls.css",
    "parts.css",
    "main.js",
    "api.js",
    "chart.js",
    "dialogs.js",
    "dom.js",
    "format.js",
    "message.js",
    "table.js",
    "trends.js",
    "pages/actions.js",
    "pages/cluster.js",
    "pages/group.js",
    "pages/held.js",
    "pages/letters.js",
    "pages/lists.js",
    "pages/overview.js",
    "pages/search.js",
    "pages/topic.js",
];

pub fn routes() -> Router {
    FILES.iter().fold(Router::new(), |routes, &(path, text)| {
        let (path, kind) = match path.rsplit('.').next() {
            Some("html") => ("/", "text/html; charset=utf-8"),
            Some("css") => (path, "text/css; charset=utf-8"),
            Some("svg") => (path, "image/svg+xml"),
            _ => (path, "text/javascript; charset=utf-8"),
        };
        routes.route(path, get(([(CONTENT_TYPE, kind)], text)))
    })
}
