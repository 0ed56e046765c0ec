package canal;

/** An INSERT, UPDATE or DELETE of one row. No two of a run are equal. */
record Change(int id, String kind, int version, String note) {}
