<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>apogee</groupId>
  <artifactId>ecosystem</artifactId>
  <version>1</version>
  <packaging>pom</packaging>
  <description>Tools and frameworks built on RocketMQ's client. See docs/rocketmq.md.</description>

  <modules>
    <module>canal.xml</module>
    <module>mqadmin.xml</module>
    <module>spring.xml</module>
  </modules>

  <properties>
    <!-- `mvn compile` leaves a folder here for each module, with classes/ and a list of its jars. -->
    <output>${project.basedir}/../../../target/ecosystem</output>
    <maven.compiler.release>17</maven.compiler.release>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
  </properties>

  <build>
    <directory>${output}/${project.artifactId}</directory>
    <sourceDirectory>src</sourceDirectory>
    <plugins>
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <version>3.13.0</version>
        <configuration>
          <includes>
            <include>${project.artifactId}/</include>
            <include>support/</include>
          </includes>
          <proc>none</proc>
          <compilerArgs>
            <!-- The libraries name annotations and jars that they do not ship. -->
            <arg>-Xlint:all,-classfile,-path</arg>
            <arg>-Werror</arg>
          </compilerArgs>
        </configuration>
      </plugin>
      <plugin>
        <artifactId>maven-dependency-plugin</artifactId>
        <version>2.8</version>
        <executions>
          <execution>
            <phase>compile</phase>
            <goals><goal>build-classpath</goal></goals>
            <configuration>
              <outputFile>${project.build.directory}/classpath</outputFile>
            </configuration>
          </execution>
        </executions>
      </plugin>
      <plugin>
        <groupId>com.spotify.fmt</groupId>
        <artifactId>fmt-maven-plugin</artifactId>
        <version>2.25</version>
        <configuration><style>aosp</style></configuration>
      </plugin>
    </plugins>
  </build>
</project>
