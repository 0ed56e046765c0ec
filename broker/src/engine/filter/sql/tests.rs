use apogee_proto::v1;
use prost::Message as _;

use super::*;
use crate::engine::Error;

/// "TRUE", "FALSE", "NULL", "error" or "rejected at N".
fn outcome(filter: &str) -> String {
    let properties = [
        ("region", "eu-west"),
        ("qty", "12"),
        ("price", "9.50"),
        ("big", "3000000000"),
        ("vip", "TRUE"),
        ("note", "it's"),
        ("blank", ""),
    ];
    let message = v1::Message {
        tag: "paid".into(),
        keys: vec!["a".into(), "b".into()],
        properties: properties.map(|(name, value)| (name.into(), value.into())).into(),
        ..Default::default()
    };
    let encoded = message.encode_to_vec();
    let message = &MessageView::parse(&encoded).unwrap();
    match Sql::parse(filter)
        .map(|sql| sql.0.truth(&Subject { message, joined_keys: Default::default() }))
    {
        Ok(Ok(Some(truth))) => truth.to_string().to_uppercase(),
        Ok(Ok(None)) => "NULL".into(),
        Ok(Err(Mismatch)) => "error".into(),
        Err(Error::InvalidFilter { place, .. }) => format!("rejected at {place}"),
        Err(other) => panic!("{other}"),
    }
}

#[test]
fn filters_give_the_results_that_rocketmq_gives() {
    for (filter, expected) in [
        ("TAGS in ('paid','sent') and qty >= 12", "TRUE"),
        ("region = 'EU-WEST'", "FALSE"),
        ("Region = 'eu-west'", "NULL"),
        ("qty = 12.0", "TRUE"),
        ("qty = '12.0'", "FALSE"),
        ("price > 9.0", "TRUE"),
        ("price > 9 OR qty = 12", "error"),
        ("qty = 12 OR price > 9", "TRUE"),
        ("qty > price", "TRUE"),
        ("big > 5", "error"),
        ("big > 2147483648", "TRUE"),
        ("qty BETWEEN -1 AND 12", "TRUE"),
        ("qty NOT BETWEEN 1 AND 11", "TRUE"),
        ("coupon BETWEEN 1 AND 2", "NULL"),
        ("vip = TRUE", "TRUE"),
        ("TRUE = vip", "error"),
        ("vip", "FALSE"),
        ("coupon", "NULL"),
        ("coupon IS NULL", "TRUE"),
        ("blank IS NOT NULL", "FALSE"),
        ("coupon <> 'x'", "NULL"),
        ("coupon NOT IN ('x')", "NULL"),
        ("NOT (coupon = 'x' AND qty = 0)", "TRUE"),
        ("coupon NOT CONTAINS 'x'", "FALSE"),
        ("NOT (coupon CONTAINS 'x')", "TRUE"),
        ("region STARTSWITH 'eu' AND note ENDSWITH '''s'", "TRUE"),
        ("region CONTAINS ''", "FALSE"),
        ("NOT region = 'us'", "error"),
        ("region = coupon", "FALSE"),
        ("coupon = voucher", "TRUE"),
        ("-qty < 0", "NULL"),
        ("13 > qty AND price > 0.0 AND qty < .5e2 AND qty <= 12L", "TRUE"),
        ("KEYS = 'a b' /* both */ -- of them", "TRUE"),
    ] {
        assert_eq!(outcome(filter), expected, "{filter}");
    }
}

#[test]
fn a_bad_filter_is_refused_at_its_place() {
    for (filter, place) in [
        ("", 1),
        ("12", 1),
        ("qty > '5'", 7),
        ("qty IN (12)", 9),
        ("'a' IN ('a')", 1),
        ("qty != 3", 5),
        ("qty == 3", 5),
        ("qty = NULL", 5),
        ("qty BETWEEN 9 AND 1", 13),
        ("region LIKE 'eu%'", 8),
        ("region = \"eu\"", 10),
        ("a.b = 1", 2),
        ("qty + 1 > 2", 5),
        ("qty > 9223372036854775808", 7),
        ("qty > 1e999", 7),
        ("note = 'é' AND (qty = 1", 24),
        ("note = 'open", 8),
        ("qty = 1 AND", 12),
    ] {
        assert_eq!(outcome(filter), format!("rejected at {place}"), "{filter}");
    }
}

#[test]
fn nesting_is_limited_and_length_is_not_nesting() {
    let nested = |depth| format!("{}qty = 12{}", "(".repeat(depth), ")".repeat(depth));
    assert_eq!(outcome(&nested(60)), "TRUE");
    for deep in
        [nested(10_000), "NOT ".repeat(10_000) + "vip", "vip".to_owned() + &" = vip".repeat(10_000)]
    {
        assert!(outcome(&deep).starts_with("rejected"));
    }
    assert_eq!(outcome(&("qty = 1 OR ".repeat(5000) + "qty = 12")), "TRUE");
}
