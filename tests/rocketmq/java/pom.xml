<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>apogee</groupId>
  <artifactId>rocketmq-scenarios</artifactId>
  <version>1</version>
  <description>Programs written for RocketMQ's classic client and for its gRPC SDK. See docs/rocketmq.md.</description>

  <properties>
    <client.version>5.1.0</client.version>
    <!-- `mvn compile` leaves classes/ and jars/ here. -->
    <output>${project.basedir}/../../../target/rocketmq-java/${client.version}</output>
    <maven.compiler.release>17</maven.compiler.release>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-client</artifactId>
      <version>${client.version}</version>
      <exclusions>
        <!-- The gRPC SDK has classes of the same names. -->
        <exclusion>
          <groupId>org.apache.rocketmq</groupId>
          <artifactId>rocketmq-proto</artifactId>
        </exclusion>
      </exclusions>
    </dependency>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-client-java</artifactId>
      <version>5.2.0</version>
    </dependency>
  </dependencies>

  <profiles>
    <!-- Before 5.3.3, the classes that sign requests have a jar of their own. -->
    <profile>
      <id>acl</id>
      <dependencies>
        <dependency>
          <groupId>org.apache.rocketmq</groupId>
          <artifactId>rocketmq-acl</artifactId>
          <version>${client.version}</version>
          <exclusions>
            <exclusion>
              <groupId>org.apache.rocketmq</groupId>
              <artifactId>rocketmq-proto</artifactId>
            </exclusion>
          </exclusions>
        </dependency>
      </dependencies>
    </profile>
  </profiles>

  <build>
    <directory>${output}</directory>
    <sourceDirectory>src</sourceDirectory>
    <plugins>
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <version>3.13.0</version>
        <configuration>
          <proc>none</proc>
          <compilerArgs>
            <!-- Each client version deprecates other calls, and names annotations it does not ship. -->
            <arg>-Xlint:all,-deprecation,-classfile,-path</arg>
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
            <goals><goal>copy-dependencies</goal></goals>
            <configuration><outputDirectory>${output}/jars</outputDirectory></configuration>
          </execution>
        </executions>
      </plugin>
      <!-- `mvn fmt:format` lays the sources out, and CI runs `mvn fmt:check`. -->
      <plugin>
        <groupId>com.spotify.fmt</groupId>
        <artifactId>fmt-maven-plugin</artifactId>
        <version>2.25</version>
        <configuration>
          <style>aosp</style>
          <!-- The benchmark's load programs have no Maven project of their own. -->
          <additionalSourceDirectories>
            <directory>${project.basedir}/../../../benches/comparison</directory>
            <directory>${project.basedir}/../../../examples/rocketmq/java</directory>
          </additionalSourceDirectories>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>
