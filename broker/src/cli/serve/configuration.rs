//! The environment and the configuration file, as two more ways to give `serve` its flags.
//!
//! A setting is defined once, as a flag. `--segment-size` is thereby also the variable
//! `APOGEE_SEGMENT_SIZE` and the key `segment-size`, with the same parser and the same rules.
//! Flags win over the environment, and that over the file. The whole file is checked, also the keys
//! that are overridden. No error repeats a line or a value, which may be a secret.

use std::{
    any::TypeId,
    error::Error as _,
    ffi::{OsStr, OsString},
    fs::File,
    io::Read,
    num::ParseIntError,
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use clap::{
    Arg, ArgAction, ArgMatches, Command,
    builder::BoolishValueParser,
    error::{ContextKind, ContextValue},
    parser::ValueSource,
};
use toml::de::{DeTable, DeValue};

/// The flag that names the file, and so is no key in it.
const CONFIG: &str = "config";
const WHOLE_NUMBER: &str = "write a whole number in plain digits";
const FILE_BYTES_MAX: u64 = 1 << 20;

/// Gives each flag of `serve` its variable, and keeps the flags of clients out of its help.
pub fn prepare(command: Command) -> Command {
    let of_clients: Vec<_> = command.get_arguments().map(|flag| flag.clone().hide(true)).collect();
    command.mut_subcommand("serve", |serve| serve.mut_args(with_variable).args(of_clients))
}

/// Parses the process's arguments. For `serve`, the environment and the file fill in the rest.
pub fn matches(command: Command) -> Result<ArgMatches> {
    let mut words: Vec<_> = std::env::args_os().collect();
    // A flag may need another that only the file gives, so this first look forgives errors.
    let first = command.clone().ignore_errors(true).get_matches_from(&words);
    if let Some((given, serve)) =
        first.subcommand_matches("serve").zip(command.find_subcommand("serve"))
    {
        let (of_clients, flags): (Vec<_>, Vec<_>) =
            serve.get_arguments().partition(|flag| flag.is_global_set());
        if let Some(flag) =
            of_clients.iter().find(|flag| source(given, flag) == ValueSource::CommandLine)
        {
            bail!(
                "--{} is for the commands that talk to a broker; `serve` listens at --grpc, and \
                 `apogee serve --help` lists its flags",
                key(flag)
            );
        }
        check_variables(&flags, given)?;
        if let Some(path) = given.get_one::<PathBuf>(CONFIG) {
            let settings = read(path, &flags)?.into_iter();
            let open =
                settings.filter(|(flag, _)| source(given, flag) == ValueSource::DefaultValue);
            words.extend(open.flat_map(|(_, words)| words));
        }
    }
    if first.subcommand().is_some() {
        check_variables(&command.get_arguments().collect::<Vec<_>>(), &first)?;
    }
    Ok(command.try_get_matches_from(words).unwrap_or_else(|mut error| {
        if error.source().is_some_and(|cause| cause.is::<ParseIntError>()) {
            error.insert(
                ContextKind::Suggested,
                ContextValue::StyledStrs(vec![WHOLE_NUMBER.into()]),
            );
        }
        error.exit()
    }))
}

fn with_variable(flag: Arg) -> Arg {
    let variable: &str = format!("APOGEE_{}", key(&flag).to_uppercase().replace('-', "_")).leak();
    let flag = if is_switch(&flag) { flag.value_parser(BoolishValueParser::new()) } else { flag };
    flag.env(variable).hide_env(true)
}

fn key(flag: &Arg) -> &str {
    flag.get_long().expect("every setting of serve is a long flag")
}

fn is_switch(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::SetTrue)
}

fn source(given: &ArgMatches, flag: &Arg) -> ValueSource {
    given.value_source(flag.get_id().as_str()).unwrap_or(ValueSource::DefaultValue)
}

/// The parser would blame a flag that the user never typed.
fn check_variables(flags: &[&Arg], given: &ArgMatches) -> Result<()> {
    for flag in flags.iter().filter(|flag| source(given, flag) != ValueSource::CommandLine) {
        if let Some(variable) = flag.get_env()
            && let Some(value) = std::env::var_os(variable)
        {
            check(flag, &value).with_context(|| format!("{} is wrong", variable.display()))?;
        }
    }
    Ok(())
}

/// Runs the flag's own parser on one value.
fn check(flag: &Arg, value: &OsStr) -> Result<()> {
    let alone = Arg::new("value")
        .value_parser(flag.get_value_parser().clone())
        .value_delimiter(flag.get_value_delimiter());
    let words = [OsStr::new(""), OsStr::new("--"), value];
    let Err(error) = Command::new("").arg(alone).try_get_matches_from(words) else { return Ok(()) };
    let choices = flag.get_possible_values();
    let choices: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
    match error.source() {
        _ if is_switch(flag) => bail!("write true or false"),
        _ if value.is_empty() => bail!("it is empty; give it a value, or leave it out"),
        _ if !choices.is_empty() => bail!("choose one of {}", choices.join(", ")),
        Some(cause) if cause.is::<ParseIntError>() => bail!("{WHOLE_NUMBER} ({cause})"),
        Some(cause) => bail!("{cause}"),
        None => bail!("{}", error.kind()),
    }
}

/// Each flag that the file sets, with the words that would say the same on the command line.
fn read<'a>(path: &Path, flags: &[&'a Arg]) -> Result<Vec<(&'a Arg, Vec<OsString>)>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the configuration file {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= FILE_BYTES_MAX,
        "{} is larger than {}, so it is no configuration file; check --config",
        path.display(),
        ByteSize(FILE_BYTES_MAX)
    );
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let at = |span: Range<usize>| {
        let line = text.bytes().take(span.start).filter(|&byte| byte == b'\n').count() + 1;
        format!("{}, line {line}", path.display())
    };
    let table = DeTable::parse(&text).map_err(|error| {
        anyhow!(
            "{}: this is not TOML: {}; write one setting a line, as in flush = \"sync\"",
            at(error.span().unwrap_or_default()),
            error.message()
        )
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.sort_by_key(|(name, _)| name.span().start);

    let folder = path.parent().unwrap_or(path);
    let mut settings = Vec::<(&Arg, _)>::new();
    for (name, value) in entries {
        let (place, name, value) = (at(name.span()), name.get_ref(), value.get_ref());
        ensure!(
            !value.is_table(),
            "{place}: `{name}` is a section, and this file has none; write each setting at the top"
        );
        let flag = find(name, flags).with_context(|| place.clone())?;
        ensure!(
            settings.iter().all(|(earlier, _)| *earlier != flag),
            "{place}: `{name}` is set twice; keep one"
        );
        let words = words(flag, value, folder);
        settings.push((flag, words.with_context(|| format!("{place}: `{name}` is wrong"))?));
    }
    Ok(settings)
}

fn find<'a>(name: &str, flags: &[&'a Arg]) -> Result<&'a Arg> {
    let dashed = name.replace('_', "-");
    let flags = flags.iter().copied().filter(|flag| key(flag) != CONFIG);
    let likeness = |flag: &Arg| {
        let (key, typed) = (key(flag), dashed.to_lowercase());
        strsim::sorensen_dice(key, &typed) + strsim::normalized_damerau_levenshtein(key, &typed)
    };
    flags.clone().find(|flag| key(flag) == dashed).ok_or_else(|| {
        let nearest = flags.max_by(|one, other| likeness(one).total_cmp(&likeness(other)));
        anyhow!(
            "there is no setting `{name}`; the nearest is `{}`, and `apogee serve --help` lists all",
            key(nearest.expect("serve has flags"))
        )
    })
}

fn words(flag: &Arg, value: &DeValue, folder: &Path) -> Result<Vec<OsString>> {
    if is_switch(flag) {
        let is_on = value.as_bool().context("write true or false, without quotes")?;
        return Ok(is_on.then(|| format!("--{}", key(flag)).into()).into_iter().collect());
    }
    let values = match value.as_array() {
        Some(list) => {
            ensure!(matches!(flag.get_action(), ArgAction::Append), "write one value, not a list");
            list.iter().map(|item| item.get_ref()).collect()
        }
        None => vec![value],
    };
    let word = |value| {
        let text = text(value)?;
        check(flag, text.as_ref())?;
        let is_path = flag.get_value_parser().type_id() == TypeId::of::<PathBuf>();
        let mut word = OsString::from(format!("--{}=", key(flag)));
        word.push(if is_path { resolve(&text, folder)? } else { text.into() });
        Ok(word)
    };
    values.into_iter().map(word).collect()
}

fn text(value: &DeValue) -> Result<String> {
    let text = match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => {
            i128::from_str_radix(number.as_str(), number.radix())?.to_string()
        }
        DeValue::Float(number) => number.as_str().into(),
        other => bail!("write text in quotes or a number, not a TOML {}", other.type_str()),
    };
    ensure!(
        !text.contains(char::REPLACEMENT_CHARACTER),
        "it holds a character that is not UTF-8; save the file as UTF-8"
    );
    Ok(text)
}

/// A path in the file starts at the file, wherever the broker is started from.
fn resolve(path: &str, folder: &Path) -> Result<PathBuf> {
    match Path::new(path).strip_prefix("~") {
        Ok(rest) => Ok(std::env::home_dir().context("there is no home folder for ~")?.join(rest)),
        Err(_) => Ok(folder.join(path)),
    }
}
