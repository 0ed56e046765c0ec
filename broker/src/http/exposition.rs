//! Writes Prometheus's text format. Whatever a label holds stays within its quotes.

use std::fmt::{Display, Write};

use crate::node::meters::{BOUNDS_US, Spread};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Debug, Default)]
pub struct Page(pub String);

impl Page {
    /// A metric with no labels.
    pub fn one(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, help, [([], value)]);
    }

    /// A counter if its name ends in `_total`, and otherwise a gauge. Empty labels are left out.
    pub fn family<'a, const LABELS: usize>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = ([(&'a str, &'a str); LABELS], impl Display)>,
    ) {
        self.describe(name, help, if name.ends_with("_total") { "counter" } else { "gauge" });
        for (labels, value) in series {
            self.sample(name, &labels, value);
        }
    }

    pub fn histogram(&mut self, name: &str, help: &str, spread: Spread) {
        self.describe(name, help, "histogram");
        let bounds = BOUNDS_US.iter().map(|&bound| (bound as f64 / 1e6).to_string());
        let mut count = 0;
        for (bound, more) in bounds.chain(["+Inf".into()]).zip(spread.buckets) {
            count += more;
            self.sample(&format!("{name}_bucket"), &[("le", &bound)], count);
        }
        self.sample(&format!("{name}_sum"), &[], spread.sum_us as f64 / 1e6);
        self.sample(&format!("{name}_count"), &[], count);
    }

    fn describe(&mut self, name: &str, help: &str, kind: &str) {
        writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}").expect("a string grows");
    }

    fn sample(&mut self, name: &str, labels: &[(&str, &str)], value: impl Display) {
        let (page, mut any) = (&mut self.0, false);
        page.push_str(name);
        for (label, text) in labels.iter().filter(|(_, text)| !text.is_empty()) {
            page.extend([if any { "," } else { "{" }, label, "=\""]);
            for character in text.chars() {
                match character {
                    '\\' | '"' => page.extend(['\\', character]),
                    '\n' => page.push_str("\\n"),
                    // The format has no escape for these, and they may reach a terminal.
                    _ if character.is_control() => {
                        page.push('\\');
                        page.extend(character.escape_unicode());
                    }
                    _ => page.push(character),
                }
            }
            page.push('"');
            any = true;
        }
        writeln!(page, "{} {value}", if any { "}" } else { "" }).expect("a string grows");
    }
}
